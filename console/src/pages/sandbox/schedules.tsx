import type { VNode } from "preact";
import { call, path, putNew } from "../../api/client";
import type { Sandbox, Schedule, ScheduledRun } from "../../api/types";
import { ending } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, closeDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Badge, Card } from "../../ui/layout";
import { Log } from "../../ui/log";
import { Await, Empty } from "../../ui/states";
import { Table } from "../../ui/table";
import { apiOf } from "../sandboxes/actions";

function NewSchedule({ api }: { api: string }): VNode {
  const act = (fields: Fields): Promise<void> =>
    putNew(api + path`/${fields("name")}`, {
      cron: fields("cron"),
      timezone: fields("timezone"),
      command: fields("command"),
    });
  return (
    <FormDialog title="New schedule" verb="Save" act={act}>
      <Field label="Name">
        <input name="name" required />
      </Field>
      <div class="pair">
        <Field label="Cron line">
          <input name="cron" placeholder="0 3 * * *" required />
        </Field>
        <Field label="Time zone">
          <input name="timezone" defaultValue="UTC" required />
        </Field>
      </div>
      <Field label="Command">
        <input name="command" required />
      </Field>
    </FormDialog>
  );
}

const outcome = (run: ScheduledRun): string =>
  run.error ?? (run.timed_out ? "timed out" : ending(run.exit_code));

function Runs({ schedule }: { schedule: Schedule }): VNode {
  const pieces = schedule.runs.toReversed().flatMap((run) => [
    { stream: "system", text: `${new Date(run.due_at).toLocaleString()}: ${outcome(run)}\n` },
    { stream: "stdout", text: run.stdout },
    { stream: "stderr", text: run.stderr },
  ]);
  return (
    <div class="form">
      <h2 id="dialog-title">The last runs of {schedule.name}</h2>
      <Log label="Their output" pieces={pieces} />
      <footer>
        <Button label="Done" onClick={closeDialog} />
      </footer>
    </div>
  );
}

export function Schedules({ sandbox }: { sandbox: Sandbox }): VNode {
  const api = `${apiOf(sandbox)}/schedules`;
  const actions = (schedule: Schedule): VNode => (
    <>
      <Button
        label="Runs"
        icon="list"
        disabled={!schedule.runs.length}
        onClick={() => openDialog(<Runs schedule={schedule} />)}
      />
      <Button
        label="Delete"
        icon="trash"
        look="bare"
        onClick={() =>
          confirmFirst("Delete", schedule.name, "Its results go too.", () =>
            call("DELETE", api + path`/${schedule.name}`),
          )
        }
      />
    </>
  );
  return (
    <Card
      title="Schedules"
      aside={
        <Button label="New schedule" icon="plus" onClick={() => openDialog(<NewSchedule api={api} />)} />
      }
    >
      <Await loaded={useLoad<Schedule[]>(api, 2000)}>
        {(schedules) => (
          <Table
            rows={schedules}
            id={({ name }) => name}
            empty={
              <Empty icon="again" title="No schedules">
                A schedule wakes the sandbox and runs a command.
              </Empty>
            }
            columns={[
              ["Name", ({ name }) => <b class="clip">{name}</b>],
              ["When", ({ cron, timezone }) => <span class="mono">{`${cron} ${timezone}`}</span>],
              ["Command", ({ command }) => <span class="mono clip">{command}</span>, "wide"],
              ["Next", ({ next_at: next }) => next && new Date(next).toLocaleString()],
              [
                "Last",
                ({ runs: [run] }) =>
                  run && <Badge text={outcome(run)} tone={run.exit_code === 0 ? "good" : "bad"} />,
              ],
              ["", actions, "actions"],
            ]}
          />
        )}
      </Await>
    </Card>
  );
}
