import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { identity, path } from "../../api/client";
import type { Toolchain } from "../../api/types";
import { useLoad } from "../../lib/load";
import { Button, Copy } from "../../ui/button";
import { Code, Editor } from "../../ui/code";
import { Choice } from "../../ui/fields";
import { Card, Page } from "../../ui/layout";
import { TemplateSelect } from "../templates/select";
import { Output } from "./output";
import { useRun } from "./run";
import { SAMPLES } from "./samples";
import { CLIENTS, type Call, type Client } from "./snippets";

const FIRST_DRAFT = { language: "python", template: "", tenant: "", codes: SAMPLES };

type Draft = typeof FIRST_DRAFT;

/** Lasts as long as the tab, or the sign-in. */
function useDraft(): [Draft, (changes: Partial<Draft>) => void] {
  // A tab that was closed or elsewhere may have missed the end of the last sign-in.
  const name = `draft ${identity.value?.key_id}`;
  const [draft, setDraft] = useState<Draft>(() => ({
    ...FIRST_DRAFT,
    ...JSON.parse(sessionStorage.getItem(name) ?? "{}"),
  }));
  useEffect(() => sessionStorage.setItem(name, JSON.stringify(draft)), [name, draft]);
  return [draft, (changes) => setDraft((draft) => ({ ...draft, ...changes }))];
}

function Snippet({ call }: { call: Call }): VNode {
  const [client, setClient] = useState<Client>("curl");
  const [language, write] = CLIENTS[client];
  const code = write(location.origin + call.path, call.body);
  const options = (Object.keys(CLIENTS) as Client[]).map((name) => [name, name] as const);
  return (
    <Card
      title="The same call, from your code"
      aside={[
        <Choice label="Client" options={options} value={client} onChange={setClient} />,
        <Copy text={code} />,
      ]}
    >
      <Code code={code} language={language} />
    </Card>
  );
}

/** It offers what the template has, and keeps the chosen one while that is being found out. */
function LanguageSelect({
  draft: { language, template },
  onChange,
}: {
  draft: Draft;
  onChange: (name: string) => void;
}): VNode {
  const found =
    useLoad<Toolchain[]>(template ? path`/languages?template=${template}` : "/languages").data ?? [];
  const all = found.some(({ name }) => name === language)
    ? found
    : [{ name: language, version: "" }, ...found];
  return (
    <select aria-label="Language" value={language} onChange={(event) => onChange(event.currentTarget.value)}>
      {all.map(({ name, version }) => (
        <option key={name} value={name}>
          {name} {version}
        </option>
      ))}
    </select>
  );
}

export function Playground(): VNode {
  const [draft, change] = useDraft();
  const { run, start, stop } = useRun();
  useEffect(() => document.querySelector<HTMLElement>(".editor textarea")?.focus(), []);
  const { language, template, tenant, codes } = draft;
  const code = codes[language] ?? "";
  const call: Call = {
    path: tenant.trim() ? path`/tenants/${tenant.trim()}/exec` : "/run",
    body: { language, code, ...(template && { template }) },
  };
  const press = (event: KeyboardEvent): void => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) start(call);
  };
  return (
    <Page
      title="Playground"
      about="Run code in a fresh sandbox, or name a tenant to keep its files between runs."
    >
      <div class="columns workbench" onKeyDown={press}>
        <Card
          title={<LanguageSelect draft={draft} onChange={(language) => change({ language })} />}
          aside={<TemplateSelect value={template} onChange={(template) => change({ template })} />}
        >
          <Editor
            code={code}
            language={language}
            onChange={(code) => change({ codes: { ...codes, [language]: code } })}
          />
          <footer class="row">
            <input
              aria-label="Tenant"
              placeholder="Tenant (optional)"
              value={tenant}
              onInput={(event) => change({ tenant: event.currentTarget.value })}
            />
            <kbd>Ctrl ↵</kbd>
            {run?.isRunning ? (
              <Button label="Stop" icon="stop" onClick={stop} />
            ) : (
              <Button label="Run" icon="play" look="primary" onClick={() => start(call)} />
            )}
          </footer>
        </Card>
        <Output run={run} />
      </div>
      <Snippet call={call} />
    </Page>
  );
}
