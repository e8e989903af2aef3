import type { VNode } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { ended, explain } from "../api/client";
import { signIn } from "../api/session";
import { useSubmission } from "../ui/dialog";
import { Field } from "../ui/fields";
import { Notice } from "../ui/states";

export function SignIn(): VNode {
  const input = useRef<HTMLInputElement>(null);
  useEffect(() => {
    document.title = "Sign in · Simmer";
    input.current?.focus();
  }, []);
  const { isBusy, problem, onSubmit } = useSubmission((fields) => signIn(fields("key")));
  return (
    <main class="sign-in">
      <form class="card form" onSubmit={onSubmit}>
        <img src="/console/assets/icon.svg" alt="" />
        <h1>Sign in to Simmer</h1>
        {ended.value && !problem && <Notice tone="warn">{explain(ended.value)}.</Notice>}
        <Field label="API key">
          <input
            ref={input}
            name="key"
            type="password"
            autocomplete="current-password"
            placeholder="simmer_…"
            required
          />
        </Field>
        {problem && <Notice tone="bad">{explain(problem.text)}</Notice>}
        <button class="button primary" aria-busy={isBusy}>
          Sign in
        </button>
        <small>
          The first key is <code>SIMMER_API_KEY</code>, or else in <code>admin.key</code> in the gateway’s
          data folder. This page does not keep it.
        </small>
      </form>
    </main>
  );
}
