import type { VNode } from "preact";
import { call, path } from "../../api/client";
import type { Webhook } from "../../api/types";
import { count } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field, words } from "../../ui/fields";
import { Issued } from "../../ui/issued";
import { Card, Chips, Page } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { Table } from "../../ui/table";
import { EventList } from "./list";

function NewWebhook(): VNode {
  const act = async (fields: Fields): Promise<void> => {
    const request = { url: fields("url"), events: words(fields("events")) };
    const { secret } = await call<{ secret: string }>("POST", "/webhooks", request);
    openDialog(<Issued why="It signs each delivery, and is not shown again." secret={secret} />);
  };
  return (
    <FormDialog title="New webhook" verb="Create" act={act}>
      <Field label="URL">
        <input name="url" type="url" required />
      </Field>
      <Field label="Events" hint="Leave it empty for all.">
        <input name="events" placeholder="sandbox.paused, service.exited" />
      </Field>
    </FormDialog>
  );
}

const remove = ({ id, url }: Webhook): void =>
  confirmFirst("Delete", url, "Events that wait for it are dropped.", () =>
    call("DELETE", path`/webhooks/${id}`),
  );

export function Events(): VNode {
  const add = (
    <Button label="New webhook" icon="plus" look="primary" onClick={() => openDialog(<NewWebhook />)} />
  );
  return (
    <Page title="Events" about="What happened to your team’s sandboxes, and who is told." actions={add}>
      <Card title="Webhooks">
        <Await loaded={useLoad<Webhook[]>("/webhooks", 5000)}>
          {(webhooks) => (
            <Table
              rows={webhooks}
              id={({ id }) => id}
              empty={
                <Empty icon="bell" title="No webhooks">
                  A webhook is sent each event, signed, until it takes it.
                </Empty>
              }
              columns={[
                ["URL", ({ url }) => <b class="clip">{url}</b>, "wide"],
                ["Events", ({ events }) => (events.length ? <Chips texts={events} most={2} /> : "All")],
                ["Waiting", ({ pending }) => count(pending), "number"],
                [
                  "Last error",
                  ({ last_error: error }) => (
                    <span class="clip" title={error ?? ""}>
                      {error}
                    </span>
                  ),
                ],
                [
                  "",
                  (hook) => <Button label="Delete" icon="trash" look="bare" onClick={() => remove(hook)} />,
                  "actions",
                ],
              ]}
            />
          )}
        </Await>
      </Card>
      <EventList />
    </Page>
  );
}
