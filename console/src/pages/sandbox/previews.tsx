import type { VNode } from "preact";
import { call, query } from "../../api/client";
import type { Port, Sandbox } from "../../api/types";
import { useLoad } from "../../lib/load";
import { Button, Copy } from "../../ui/button";
import { type Fields, FormDialog, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Badge, Card } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { Table } from "../../ui/table";
import { apiOf } from "../sandboxes/actions";

const TOKEN_SECONDS = 3600;

/** A tenant's own address, unless it would need a token that the other does not. */
const address = (port: Port): string => (port.tenant_access === port.access && port.tenant_url) || port.url;

export function Previews({ sandbox }: { sandbox: Sandbox }): VNode {
  const api = `${apiOf(sandbox)}/preview-ports`;
  const loaded = useLoad<{ ports: Port[] }>(api);
  const linkTo = async (port: Port): Promise<string> => {
    if (port.access === "public") return address(port);
    const grant = await call<{ token: string; query_param: string }>("POST", `${api}/${port.port}/token`, {
      expires_in_seconds: TOKEN_SECONDS,
    });
    return `${port.url}/${query({ [grant.query_param]: grant.token })}`;
  };
  // In a tab of its own, on its own origin, with no handle on this one.
  const visit = async (port: Port): Promise<void> =>
    void open(port.access === "public" ? port.url : await linkTo(port), "_blank", "noopener,noreferrer");
  const publish = (fields: Fields): Promise<void> =>
    call("POST", api, { port: Number(fields("port")), access: fields("access") });
  const dialog = (
    <FormDialog title="Publish a port" verb="Publish" act={publish}>
      <Field label="Port">
        <input name="port" type="number" min={1024} max={65535} defaultValue="3000" required />
      </Field>
      <Field label="Access">
        <select name="access">
          <option value="private">Private: needs a token</option>
          <option value="public">Public: anyone with the address</option>
        </select>
      </Field>
    </FormDialog>
  );
  const actions = (port: Port): VNode => (
    <>
      <Button label="Open" icon="globe" onClick={() => visit(port)} />
      <Copy
        text={() => linkTo(port)}
        label={port.access === "public" ? "Copy the address" : "Copy a link that opens it for an hour"}
        look="bare"
      />
      <Button
        label="Unpublish"
        icon="trash"
        look="bare"
        onClick={() => call("DELETE", `${api}/${port.port}`)}
      />
    </>
  );
  return (
    <Card
      title="Published ports"
      aside={<Button label="Publish a port" icon="plus" onClick={() => openDialog(dialog)} />}
    >
      <Await loaded={loaded}>
        {({ ports }) => (
          <Table
            rows={ports}
            id={({ port }) => port}
            empty={
              <Empty icon="globe" title="No port is published">
                Start a server, such as <code>python3 -m http.server 3000</code>, and publish its port to get
                an address.
              </Empty>
            }
            columns={[
              ["Port", ({ port }) => <b>{port}</b>],
              [
                "Access",
                ({ access }) => <Badge text={access} tone={access === "public" ? "warn" : "plain"} />,
              ],
              ["Address", (port) => <span class="mono clip">{address(port)}</span>, "wide"],
              ["", actions, "actions"],
            ]}
          />
        )}
      </Await>
    </Card>
  );
}
