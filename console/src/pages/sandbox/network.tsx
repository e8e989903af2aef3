import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { call, query } from "../../api/client";
import type { NetworkEvent, Sandbox } from "../../api/types";
import { bytes } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, openDialog } from "../../ui/dialog";
import { Choice, Field, words } from "../../ui/fields";
import { Badge, Card, Chips, Facts, When } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { PAGE, Table, useLogPages } from "../../ui/table";
import { apiOf } from "../sandboxes/actions";

const VERDICTS = [
  ["", "All"],
  ["allowed", "Allowed"],
  ["blocked", "Blocked"],
  ["failed", "Failed"],
] as const;

function Rules({ sandbox }: { sandbox: Sandbox }): VNode {
  const { allow_out: allow, deny_out: deny } = sandbox.network;
  const act = (fields: Fields): Promise<void> =>
    call("PATCH", apiOf(sandbox), {
      network: { allow_out: words(fields("allow_out")), deny_out: words(fields("deny_out")) },
    });
  const dialog = (
    <FormDialog title="Network rules" verb="Save" act={act}>
      <Field
        label="Allow"
        hint="Addresses, CIDRs, domains and *.domains. With no deny list, only these are reached."
      >
        <textarea name="allow_out" rows={4} defaultValue={allow.join("\n")} placeholder="api.example.com" />
      </Field>
      <Field label="Deny" hint="0.0.0.0/0 denies everything. Allow wins.">
        <textarea name="deny_out" rows={3} defaultValue={deny.join("\n")} />
      </Field>
    </FormDialog>
  );
  const isClosed = deny.includes("0.0.0.0/0") || (allow.length > 0 && !deny.length);
  const whenClosed = allow.length ? "Only what is allowed" : "Nothing";
  const facts = {
    Reaches: isClosed ? whenClosed : `The public internet${deny.length ? ", less what is denied" : ""}`,
    Allowed: allow.length ? <Chips texts={allow} /> : null,
    Denied: deny.length ? <Chips texts={deny} /> : null,
  };
  return (
    <Card title="Rules" aside={<Button label="Edit rules" icon="edit" onClick={() => openDialog(dialog)} />}>
      <Facts facts={facts} />
    </Card>
  );
}

function destination({ host, dst_ip: address, dst_port: port, method, path, status }: NetworkEvent): VNode {
  return (
    <span class="mono clip" title={address ?? undefined}>
      {host ?? address}:{port} <span class="muted">{method && `${method} ${path} ${status}`}</span>
    </span>
  );
}

export function Network({ sandbox }: { sandbox: Sandbox }): VNode {
  const [verdict, setVerdict] = useState("");
  const [before, pager] = useLogPages(verdict);
  const loaded = useLoad<{ data: NetworkEvent[] }>(
    `${apiOf(sandbox)}/network${query({ verdict, before, limit: PAGE })}`,
    3000,
  );
  return (
    <>
      <Rules sandbox={sandbox} />
      <Card
        title="Network log"
        aside={<Choice label="Verdict" options={VERDICTS} value={verdict} onChange={setVerdict} />}
      >
        <Await loaded={loaded}>
          {({ data }) => [
            <Table
              rows={data}
              id={(event) => event.id}
              empty={
                <Empty icon="pulse" title="Nothing is logged here">
                  A connection appears when it ends, and so does a name that was refused.
                </Empty>
              }
              columns={[
                ["Verdict", (event) => <Badge text={event.verdict} />],
                ["Destination", destination, "wide"],
                ["Reason", (event) => <span class="muted">{event.error_code ?? event.match_rule}</span>],
                ["Sent", (event) => bytes(event.bytes_sent), "number"],
                ["Received", (event) => bytes(event.bytes_recv), "number"],
                ["When", (event) => <When time={event.ts} />, "number"],
              ]}
            />,
            pager(data),
          ]}
        </Await>
      </Card>
    </>
  );
}
