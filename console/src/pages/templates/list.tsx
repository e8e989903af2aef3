import type { VNode } from "preact";
import { call, path } from "../../api/client";
import type { Identity, Template } from "../../api/types";
import { NONE, mebibytes } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { go } from "../../lib/router";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Badge, Card, Page } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { Table } from "../../ui/table";
import { Depth, OtherPools, ResizeButton, poolOf, usePools } from "./pool";

const linkTo = ({ name }: Template): string => path`#/templates/${name}`;

export const resourcesOf = (template: Template): string =>
  `${template.vcpu} vCPU · ${mebibytes(template.memory_mib)} · ${mebibytes(template.disk_mib)} disk`;

/** A system template is `pending` until its first use, though nothing is under way. */
export function State({ template: { status, latest_build_id: build } }: { template: Template }): VNode {
  return <Badge text={status === "pending" && !build ? "not built" : status} />;
}

function NewTemplate(): VNode {
  const act = async (fields: Fields): Promise<void> => {
    const request = {
      name: fields("name"),
      dockerfile: fields("dockerfile"),
      vcpu: Number(fields("vcpu")),
      memory_mib: Number(fields("memory_mib")),
    };
    go(linkTo(await call<Template>("POST", "/templates", request)));
  };
  return (
    <FormDialog title="New template" verb="Build" draft="new template" act={act}>
      <Field label="Name">
        <input name="name" maxLength={64} placeholder="my-app" required />
      </Field>
      <Field
        label="Dockerfile"
        hint="FROM takes an image, or template:NAME. To COPY files in, use simmer template build."
      >
        <textarea
          name="dockerfile"
          rows={7}
          spellcheck={false}
          defaultValue={"FROM python:3.12-slim\nRUN pip install numpy\n"}
          required
        />
      </Field>
      <div class="pair">
        <Field label="vCPUs">
          <input name="vcpu" type="number" min={1} defaultValue="1" required />
        </Field>
        <Field label="Memory (MiB)">
          <input name="memory_mib" type="number" min={256} defaultValue="1024" required />
        </Field>
      </div>
    </FormDialog>
  );
}

export function Templates({ me }: { me: Identity }): VNode {
  const [loaded, pools] = [useLoad<Template[]>("/templates", 3000), usePools(me)];
  const pooled = (show: typeof Depth) => (template: Template) => {
    const pool = poolOf(template, pools);
    return pool && show({ pool });
  };
  const add = (
    <Button label="New template" icon="plus" look="primary" onClick={() => openDialog(<NewTemplate />)} />
  );
  return (
    <Page title="Templates" about="What sandboxes start from. Each has its own pool." actions={add}>
      <Card>
        <Await loaded={loaded}>
          {(templates) => (
            <Table
              rows={templates}
              id={({ id }) => id}
              empty={
                <Empty icon="layers" title="No templates yet">
                  Build one from any OCI image, with no Docker daemon.
                </Empty>
              }
              columns={[
                [
                  "Name",
                  (template) => (
                    <a class="name clip" href={linkTo(template)}>
                      {template.name}
                    </a>
                  ),
                ],
                ["State", (template) => <State template={template} />],
                ["Resources", (template) => <span class="muted">{resourcesOf(template)}</span>],
                me.admin && ["Pool", pooled(Depth), "wide"],
                me.admin && [
                  "Bounds",
                  pooled(({ pool }) => (
                    <>
                      {pool.min}
                      {NONE}
                      {pool.max}
                    </>
                  )),
                  "number",
                ],
                me.admin && ["", pooled(ResizeButton), "actions"],
              ]}
            />
          )}
        </Await>
      </Card>
      {me.admin && loaded.data && <OtherPools pools={pools} listed={loaded.data} />}
    </Page>
  );
}
