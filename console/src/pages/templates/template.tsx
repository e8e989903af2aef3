import type { VNode } from "preact";
import { call, path } from "../../api/client";
import type { Build, Identity, Template } from "../../api/types";
import { useCell } from "../../lib/cell";
import { duration, shortId } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { go, route, setSearch } from "../../lib/router";
import { Button } from "../../ui/button";
import { FormDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Badge, Card, Facts, Page, When } from "../../ui/layout";
import { Await, Empty, Notice } from "../../ui/states";
import { Table } from "../../ui/table";
import { enterNew } from "../sandboxes/create";
import { BuildLog } from "./build-log";
import { State, resourcesOf } from "./list";
import { Depth, ResizeButton, poolOf, usePools } from "./pool";
import { Rollout } from "./rollout";
import { Tags } from "./tags";

const isRunning = ({ status }: Build): boolean => ["pending", "building", "snapshotting"].includes(status);

function took({ started_at: start, finalized_at: end }: Build): string {
  return duration(start ? Math.max(0, (end ? Date.parse(end) : Date.now()) - Date.parse(start)) : null);
}

const isImported = ({ status, latest_build_id: build }: Template): boolean => status === "ready" && !build;

function Latest({ api, template, build }: { api: string; template: Template; build?: Build }): VNode {
  if (!build) {
    return (
      <Card>
        <Empty icon="layers" title="No builds">
          {isImported(template)
            ? "It is built in, or was imported."
            : "It is built on first use, or when you press Build."}
        </Empty>
      </Card>
    );
  }
  const url = `${api}/builds/${build.id}`;
  const cancel = isRunning(build) && (
    <Button label="Cancel the build" icon="stop" onClick={() => call("DELETE", url)} />
  );
  return (
    <Card title={`Build ${shortId(build.id)}`} aside={[<Badge text={build.status} />, cancel]}>
      {build.error_message && <Notice tone="bad">{build.error_message}</Notice>}
      <BuildLog key={url} url={`${url}/logs`} />
    </Card>
  );
}

function Loaded({ me, template, api }: { me: Identity; template: Template; api: string }): VNode {
  const [builds, pool] = [useLoad<Build[]>(`${api}/builds`, 2000), poolOf(template, usePools(me))];
  const wanted = useCell(route).search.get("build");
  const isOwn = template.team_id !== "system";
  const rebuild = async (changes?: object): Promise<void> =>
    setSearch({ build: (await call<Build>("POST", `${api}/builds`, changes)).id });
  const editor = template.source && isOwn && (
    <FormDialog
      title={`The Dockerfile of ${template.name}`}
      verb="Build"
      draft={template.id}
      act={(fields) => rebuild({ ...template.source, dockerfile: fields("dockerfile") })}
    >
      <Field label="Dockerfile" hint="Steps before the first change come from the cache.">
        <textarea
          name="dockerfile"
          rows={14}
          spellcheck={false}
          defaultValue={template.source.dockerfile}
          required
        />
      </Field>
    </FormDialog>
  );
  const remove = (): void =>
    confirmFirst("Delete", template.name, "Its builds and its pool go too.", async () => {
      await call("DELETE", api);
      go("#/templates");
    });
  const actions = (
    <>
      <Button
        label="Open a terminal"
        icon="terminal"
        disabled={template.status !== "ready"}
        onClick={() => enterNew({ from_template: template.name })}
      />
      {editor && <Button label="Edit" icon="edit" onClick={() => openDialog(editor)} />}
      <Button label="Build" icon="again" disabled={isImported(template)} onClick={() => rebuild()} />
      <Button
        label="Roll out"
        icon="people"
        disabled={!template.version}
        onClick={() => openDialog(<Rollout template={template} />)}
      />
      <Button label="Delete" icon="trash" look="danger" onClick={remove} />
    </>
  );
  return (
    <Page
      title={template.name}
      parent={["#/templates", "Templates"]}
      badge={<State template={template} />}
      about={resourcesOf(template)}
      actions={actions}
    >
      <Await loaded={builds}>
        {(all) => (
          <div class="columns builds">
            <Latest api={api} template={template} build={all.find(({ id }) => id === wanted) ?? all[0]} />
            <div class="stack">
              {pool && (
                <Card title="Pool" aside={<ResizeButton pool={pool} />}>
                  <Facts
                    facts={{
                      Ready: <Depth pool={pool} />,
                      Bounds: `${pool.min} to ${pool.max}`,
                      Error: pool.error,
                    }}
                  />
                </Card>
              )}
              {isOwn && <Tags api={api} />}
              {all.length > 0 && (
                <Card title="Builds">
                  <Table
                    rows={all}
                    id={({ id }) => id}
                    empty={null}
                    columns={[
                      [
                        "Id",
                        ({ id }) => (
                          <a class="name mono" href={`#${api}?build=${id}`}>
                            {shortId(id)}
                          </a>
                        ),
                      ],
                      ["State", ({ status }) => <Badge text={status} />],
                      ["Took", took, "number"],
                      ["Began", (build) => <When time={build.created_at} />, "number"],
                    ]}
                  />
                </Card>
              )}
            </div>
          </div>
        )}
      </Await>
    </Page>
  );
}

export function TemplatePage({ me, id }: { me: Identity; id: string }): VNode {
  const api = path`/templates/${id}`;
  return (
    <Await loaded={useLoad<Template>(api, 2000)}>
      {(template) => <Loaded me={me} template={template} api={api} />}
    </Await>
  );
}
