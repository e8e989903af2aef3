import type { VNode } from "preact";
import { useMemo, useState } from "preact/hooks";
import { useCell } from "../../lib/cell";
import { useLoad } from "../../lib/load";
import { route, setSearch } from "../../lib/router";
import { Copy } from "../../ui/button";
import { Code } from "../../ui/code";
import { Search } from "../../ui/fields";
import { Card, Page } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { example } from "./example";
import {
  type Api,
  type Body,
  MAX_DEPTH,
  type Operation,
  type Property,
  describe,
  namesIn,
  propertiesOf,
  typeOf,
} from "./openapi";

/** A route is in the first group that it matches. */
const GROUPS: [string, RegExp][] = [
  ["Running code", /^\/run|\/(exec|code|contexts|terminals|mcp)\b/],
  ["Judging and jobs", /^\/(judge|jobs|languages)/],
  ["Desktops", /\/desktop\//],
  ["Services and schedules", /\/(services|schedules)/],
  ["Usage and events", /^\/(usage|events|webhooks)/],
  ["Files", /\/(files|folders)$/],
  ["Snapshots", /snapshot|fork|rollback/],
  ["Network and previews", /network|preview/],
  ["Secrets", /secret|provider/],
  ["Sandboxes", /^\/sandboxes/],
  ["Tenants", /^\/tenants/],
  ["Workspaces", /^\/workspaces/],
  ["Templates and pools", /^\/(templates|pools|build)/],
  ["Administration", /^\/(teams|keys|audit|hosts|backup)/],
  ["The gateway and this console", /./],
];

const prose = (text: string): (VNode | string)[] =>
  text.split("`").map((part, at) => (at % 2 ? <code>{part}</code> : part));

/** `above` has the types that these are within, so that one that holds itself is shown once. */
function Properties({
  api,
  properties,
  above = [],
}: {
  api: Api;
  properties: Property[];
  above?: string[];
}): VNode | null {
  if (!properties.length || above.length >= MAX_DEPTH) return null;
  const kind = (schema: Property["schema"]): string => typeOf(api, schema).replace("[]", "");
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
          {!above.includes(kind(schema)) && (
            <Properties api={api} properties={propertiesOf(api, schema)} above={[...above, kind(schema)]} />
          )}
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
      {body.description?.endsWith(".") && <p class="muted">{prose(body.description)}</p>}
      <Properties api={api} properties={propertiesOf(api, schema)} />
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
  const parameters = operation.parameters.map(({ name, schema, description, required }) => ({
    name,
    schema: { ...schema, description },
    isRequired: required,
  }));
  const call = isOpen ? example(api, method, path, operation) : "";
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
          <p class="whole">{operation.description}</p>
          {parameters.length > 0 && (
            <div>
              <h3>Parameters</h3>
              <Properties api={api} properties={parameters} />
            </div>
          )}
          {operation.requestBody && <Payload api={api} title="Takes" body={operation.requestBody} />}
          {replies.map(([status, body]) => (
            <Payload api={api} title={`Answers ${status}`} body={body} />
          ))}
          <div class="whole">
            <h3 class="row">
              Example <Copy text={call} label="Copy the example" look="bare" />
            </h3>
            <Code code={call} language="bash" />
          </div>
        </div>
      )}
    </details>
  );
}

/** Gives each route, with the text that a search looks in. */
function index(api: Api): { method: string; path: string; operation: Operation; text: string }[] {
  return Object.entries(api.paths)
    .sort(([a], [b]) => Number(b.startsWith("/run")) - Number(a.startsWith("/run")))
    .flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => {
        const text = [method, path, operation.summary, ...namesIn(api, operation)].join(" ").toLowerCase();
        return { method, path, operation, text };
      }),
    );
}

function Routes({ api, q }: { api: Api; q: string }): VNode {
  const words = q.toLowerCase().split(" ");
  const routes = useMemo(() => index(api), [api]).filter(({ text }) =>
    words.every((word) => text.includes(word)),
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
      actions={<Search hint="Find a route or a field" value={q} onChange={(q) => setSearch({ q })} />}
    >
      <Await loaded={loaded}>{(api) => <Routes api={api} q={q} />}</Await>
    </Page>
  );
}
