import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { useCell } from "../../lib/cell";
import { useLoad } from "../../lib/load";
import { route, setSearch } from "../../lib/router";
import { Search } from "../../ui/fields";
import { Card, Chips, Page } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { type Api, type Body, type Operation, type Schema, describe, propertiesOf, typeOf } from "./openapi";

/** A route is in the first group that it matches. */
const GROUPS: [string, RegExp][] = [
  ["Running code", /^\/run|\/(exec|code|contexts)\b/],
  ["Files", /\/(files|folders)$/],
  ["Snapshots", /snapshot|fork|rollback/],
  ["Network and previews", /network|preview/],
  ["Secrets", /secret|provider/],
  ["Sandboxes", /^\/sandboxes/],
  ["Tenants", /^\/tenants/],
  ["Workspaces", /^\/workspaces/],
  ["Templates and pools", /^\/(templates|pools|build)/],
  ["Administration", /^\/(teams|keys|audit)/],
  ["The gateway and this console", /./],
];
const MAX_DEPTH = 2;

const prose = (text: string): (VNode | string)[] =>
  text.split("`").map((part, at) => (at % 2 ? <code>{part}</code> : part));

function Properties({ api, schema, depth }: { api: Api; schema: Schema; depth: number }): VNode | null {
  const properties = depth < MAX_DEPTH ? propertiesOf(api, schema) : [];
  if (!properties.length) return null;
  return (
    <ul class="properties">
      {properties.map(({ name, schema, isRequired }) => (
        <li>
          <span class="mono">
            {name}
            {!isRequired && "?"}
          </span>{" "}
          <span class="mono type">{typeOf(api, schema)}</span>{" "}
          <span class="muted">{prose(describe(schema))}</span>
          <Properties api={api} schema={schema} depth={depth + 1} />
        </li>
      ))}
    </ul>
  );
}

function Payload({ api, title, body }: { api: Api; title: string; body: Body }): VNode {
  const [media, { schema = {} } = {}] = Object.entries(body.content ?? {})[0] ?? ["no body"];
  return (
    <div>
      <h3>
        {title} <small>{schema.$ref || schema.items ? typeOf(api, schema) : media}</small>
      </h3>
      <Properties api={api} schema={schema} depth={0} />
    </div>
  );
}

function Route({
  api,
  method,
  path,
  operation,
}: {
  api: Api;
  method: string;
  path: string;
  operation: Operation;
}): VNode {
  const [isOpen, setOpen] = useState(false);
  const inQuery = operation.parameters
    .filter((parameter) => parameter.in === "query")
    .map(({ name }) => name);
  const replies = Object.entries(operation.responses).filter(([status]) => status !== "default");
  return (
    <details class="route" onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        <span class={`method ${method}`}>{method}</span>
        <span class="mono">{path}</span>
        <span class="muted clip">{operation.summary}</span>
      </summary>
      {isOpen && (
        <div class="payloads">
          {inQuery.length > 0 && (
            <div>
              <h3>Query</h3>
              <Chips texts={inQuery} />
            </div>
          )}
          {operation.requestBody && <Payload api={api} title="Takes" body={operation.requestBody} />}
          {replies.map(([status, body]) => (
            <Payload api={api} title={`Answers ${status}`} body={body} />
          ))}
        </div>
      )}
    </details>
  );
}

function Routes({ api, q }: { api: Api; q: string }): VNode {
  const routes = Object.entries(api.paths)
    .sort(([a], [b]) => Number(b.startsWith("/run")) - Number(a.startsWith("/run")))
    .flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ method, path, operation })),
    )
    .filter(({ method, path, operation }) =>
      q
        .toLowerCase()
        .split(" ")
        .every((word) => `${method} ${path} ${operation.summary}`.toLowerCase().includes(word)),
    );
  if (!routes.length) return <Empty icon="search" title="No route matches" />;
  const cards = GROUPS.map((group) => {
    const own = routes.filter(({ path }) => GROUPS.find(([, pattern]) => pattern.test(path)) === group);
    return (
      own.length > 0 && (
        <Card title={group[0]}>
          {own.map((one) => (
            <Route key={one.method + one.path} api={api} {...one} />
          ))}
        </Card>
      )
    );
  });
  return <>{cards}</>;
}

export function Reference(): VNode {
  const [loaded, q] = [useLoad<Api>("/openapi.json"), useCell(route).search.get("q") ?? ""];
  const about = (
    <>
      Send your key as <code>X-API-Key</code>. Errors are <code>{'{"error": {"code", "message"}}'}</code>.
      From <a href="/openapi.json">openapi.json</a>.
    </>
  );
  return (
    <Page
      title="API reference"
      about={about}
      actions={<Search hint="Find a route" value={q} onChange={(q) => setSearch({ q })} />}
    >
      <Await loaded={loaded}>{(api) => <Routes api={api} q={q} />}</Await>
    </Page>
  );
}
