import { type Api, type Operation, resolve } from "./openapi";

const quoted = (text: string): string => `'${text.replaceAll("'", `'\\''`)}'`;

/** Gives a call of the route with curl, from the examples of its body and of the parameters that it needs. */
export function example(api: Api, method: string, route: string, operation: Operation): string {
  const needed = (place: string): [string, string][] =>
    operation.parameters
      .filter((one) => one.in === place && one.required)
      .map((one) => [one.name, String(one.example)]);
  const path = needed("path").reduce((path, [name, value]) => path.replace(`{${name}}`, value), route);
  const query = needed("query")
    .map((pair) => pair.join("="))
    .join("&");
  const [media, { schema = {} } = {}] = Object.entries(operation.requestBody?.content ?? {})[0] ?? [];
  const body =
    media === "application/json"
      ? `-d ${quoted(JSON.stringify(resolve(api, schema).example))}`
      : "--data-binary @file";
  const lines = [
    `curl ${method === "get" ? "" : `-X ${method.toUpperCase()} `}${quoted(location.origin + path + (query && `?${query}`))}`,
    operation.security.length > 0 && '-H "X-API-Key: $SIMMER_API_KEY"',
    ...needed("header").map((pair) => `-H ${quoted(pair.join(": "))}`),
    route.endsWith("/mcp") &&
      "-H 'Accept: application/json, text/event-stream' -H 'Content-Type: application/json'",
    media && body,
  ];
  if (!operation.responses["101"] || route.includes("/ports/")) {
    const upgrade = operation.responses["101"] && "-H 'Connection: upgrade' -H 'Upgrade: tcp'";
    return [...lines, upgrade].filter(Boolean).join(" \\\n  ");
  }
  const [, ...headers] = lines.filter(Boolean);
  return [`wscat -c ${quoted(location.origin.replace("http", "ws") + path)}`, ...headers].join(" \\\n  ");
}
