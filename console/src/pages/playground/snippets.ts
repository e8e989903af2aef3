export interface Call {
  path: string;
  body: Record<string, string>;
}

export type Client = "curl" | "Python" | "TypeScript";

/** JSON's strings are also Python's and JavaScript's. */
const fields = (body: Call["body"], indent: string): string =>
  Object.entries(body)
    .map(([name, value]) => `${indent}"${name}": ${JSON.stringify(value)},`)
    .join("\n");

const forShell = (text: string): string => `'${text.replaceAll("'", `'\\''`)}'`;

/** Each reads its key from the environment, and needs no package. */
export const CLIENTS: Record<Client, [string, (url: string, body: Call["body"]) => string]> = {
  curl: [
    "bash",
    (url, body) => `curl ${forShell(url)} \\
  -H "X-API-Key: $SIMMER_API_KEY" \\
  -H "Content-Type: application/json" \\
  -d ${forShell(JSON.stringify(body))}`,
  ],
  Python: [
    "python",
    (url, body) => `import json, os, urllib.request

body = {
${fields(body, "    ")}
}
headers = {"X-API-Key": os.environ["SIMMER_API_KEY"], "Content-Type": "application/json"}
request = urllib.request.Request(${JSON.stringify(url)}, json.dumps(body).encode(), headers)
print(json.load(urllib.request.urlopen(request))["stdout"])`,
  ],
  TypeScript: [
    "javascript",
    (url, body) => `const reply = await fetch(${JSON.stringify(url)}, {
  method: "POST",
  headers: { "X-API-Key": process.env.SIMMER_API_KEY ?? "", "Content-Type": "application/json" },
  body: JSON.stringify({
${fields(body, "    ")}
  }),
});
if (!reply.ok) throw new Error(await reply.text());
console.log((await reply.json()).stdout);`,
  ],
};
