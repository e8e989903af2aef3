import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { call, path, send } from "../../api/client";
import type { Sandbox, Service } from "../../api/types";
import { count } from "../../lib/format";
import { ending } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field, pairs } from "../../ui/fields";
import { Badge, Card, When } from "../../ui/layout";
import { Log, type Piece, append } from "../../ui/log";
import { Await, Empty } from "../../ui/states";
import { Table } from "../../ui/table";
import { apiOf } from "../sandboxes/actions";
import { Schedules } from "./schedules";

function NewService({ api }: { api: string }): VNode {
  const act = (fields: Fields): Promise<void> =>
    call("PUT", api + path`/${fields("name")}`, {
      command: fields("command"),
      env: pairs(fields("env"), "env"),
      restart: fields("restart"),
      keep_awake: fields("idle") === "awake",
    });
  return (
    <FormDialog title="New service" verb="Start" act={act}>
      <Field label="Name" hint="It replaces a service of the same name. Starting it wakes the sandbox.">
        <input name="name" required />
      </Field>
      <Field label="Command">
        <input name="command" placeholder="python3 server.py" required />
      </Field>
      <Field label="Variables" hint="One key=value on each line. It also has the sandbox’s own.">
        <textarea name="env" rows={2} />
      </Field>
      <div class="pair">
        <Field label="Restart">
          <select name="restart">
            <option value="on_failure">After a failure</option>
            <option value="always">Always</option>
            <option value="never">Never</option>
          </select>
        </Field>
        <Field label="When idle">
          <select name="idle">
            <option value="pause">Pause the sandbox</option>
            <option value="awake">Keep it awake</option>
          </select>
        </Field>
      </div>
    </FormDialog>
  );
}

/** Following a log does not wake its sandbox. */
function Output({ url }: { url: string }): VNode {
  const [pieces, setPieces] = useState<Piece[]>([]);
  useEffect(() => {
    const stop = new AbortController();
    const add = (stream: string, text: string): void => setPieces((all) => append(all, [{ stream, text }]));
    const follow = async (): Promise<void> => {
      const { body } = await send("GET", `${url}?follow=true`, undefined, stop.signal);
      const write = (text: string): void => add("stdout", text);
      await body?.pipeThrough(new TextDecoderStream()).pipeTo(new WritableStream({ write }));
    };
    follow().catch(() => stop.signal.aborted || add("system", "The log was cut off.\n"));
    return () => stop.abort();
  }, [url]);
  return <Log label="The service’s output" pieces={pieces} />;
}

function LastExit({ service: { last_exit: exit } }: { service: Service }): VNode | null {
  return (
    exit && (
      <>
        {exit.out_of_memory ? "Out of memory" : ending(exit.exit_code, exit.signal)}, <When time={exit.at} />
      </>
    )
  );
}

export function Services({ sandbox }: { sandbox: Sandbox }): VNode {
  const api = `${apiOf(sandbox)}/services`;
  const [loaded, [chosen, choose]] = [useLoad<Service[]>(api, 2000), useState("")];
  const shown = loaded.data?.find(({ name }) => name === chosen) ?? loaded.data?.[0];
  const actions = ({ name }: Service): VNode => (
    <>
      <Button label="Log" icon="list" onClick={() => choose(name)} />
      <Button
        label="Delete"
        icon="trash"
        look="bare"
        onClick={() =>
          confirmFirst("Delete", name, "It is stopped, and its log goes.", () =>
            call("DELETE", api + path`/${name}`),
          )
        }
      />
    </>
  );
  return (
    <div class="stack">
      <Card
        title="Services"
        aside={
          <Button label="New service" icon="plus" onClick={() => openDialog(<NewService api={api} />)} />
        }
      >
        <Await loaded={loaded}>
          {(services) => (
            <Table
              rows={services}
              id={({ name }) => name}
              empty={
                <Empty icon="play" title="No services">
                  A service is restarted when it fails, and whenever the sandbox starts from its files.
                </Empty>
              }
              columns={[
                ["Name", ({ name }) => <b class="clip">{name}</b>],
                ["State", ({ status }) => <Badge text={status} />],
                ["Command", ({ command }) => <span class="mono clip">{command}</span>, "wide"],
                ["Restarts", ({ restarts }) => count(restarts), "number"],
                ["Last exit", (service) => <LastExit service={service} />],
                ["", actions, "actions"],
              ]}
            />
          )}
        </Await>
      </Card>
      {shown && (
        <Card title={`Output of ${shown.name}`}>
          <Output key={shown.name} url={api + path`/${shown.name}/logs`} />
        </Card>
      )}
      <Schedules sandbox={sandbox} />
    </div>
  );
}
