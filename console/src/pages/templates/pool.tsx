import type { VNode } from "preact";
import { call, path } from "../../api/client";
import type { Identity, Pool, Team, Template } from "../../api/types";
import { useLoad } from "../../lib/load";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Card } from "../../ui/layout";
import { Table } from "../../ui/table";
import { TEAMS } from "../keys";

const MOST_PIPS = 16;

const keyOf = ({ name, team_id: team }: Template): string =>
  ["default", "system"].includes(team) ? name : `${name}@${team}`;

/** Only an admin may see them. */
export const usePools = (me: Identity): Pool[] =>
  useLoad<Pool[]>(me.admin ? "/pools" : null, 2000).data ?? [];

export const poolOf = (template: Template, pools: Pool[]): Pool | undefined =>
  pools.find((pool) => pool.template === keyOf(template));

/** A pip for each member that the pool aims for, or for several in a large pool. */
export function Depth({ pool: { ready, starting, target, min, max, error } }: { pool: Pool }): VNode {
  const size = Math.max(target, ready);
  const each = Math.ceil(size / MOST_PIPS) || 1;
  const state = (at: number): string => (at < ready ? "ready" : at < ready + starting ? "starting" : "");
  return (
    <span class="depth" title={error ?? `${ready} ready, ${starting} starting; between ${min} and ${max}`}>
      <span class={error ? "bad" : size ? "" : "muted"}>
        {ready} of {target}
      </span>
      {Array.from({ length: Math.ceil(size / each) }, (_, pip) => (
        <i class={state(pip * each)} />
      ))}
    </span>
  );
}

export function ResizeButton({ pool }: { pool: Pool }): VNode {
  // A bare name would mean the template of one's own team.
  const key = pool.template.includes("@") ? pool.template : `${pool.template}@default`;
  const act = (fields: Fields): Promise<void> =>
    call("PUT", path`/pools/${key}`, { min: Number(fields("min")), max: Number(fields("max")) });
  const dialog = (
    <FormDialog title={`The ${pool.template} pool`} verb="Save" act={act}>
      <p class="muted">
        It follows demand between these bounds. They last until the settings file gives this pool others.
      </p>
      <div class="pair">
        <Field label="Minimum">
          <input name="min" type="number" min={0} defaultValue={String(pool.min)} required />
        </Field>
        <Field label="Maximum">
          <input name="max" type="number" min={0} defaultValue={String(pool.max)} required />
        </Field>
      </div>
    </FormDialog>
  );
  return <Button label="Resize the pool" icon="edit" look="bare" onClick={() => openDialog(dialog)} />;
}

/** The pools of other teams' templates, and of tags. */
export function OtherPools({ pools, listed }: { pools: Pool[]; listed: Template[] }): VNode | null {
  const teams = useLoad<Team[]>(TEAMS).data ?? [];
  const others = pools.filter((pool) => !listed.some((template) => keyOf(template) === pool.template));
  const teamOf = ({ template }: Pool): string | undefined =>
    teams.find(({ id }) => id === (template.split("@")[1] ?? "default"))?.name;
  if (!others.length) return null;
  return (
    <Card title="Pools of other teams, and of tags">
      <Table
        rows={others}
        id={(pool) => pool.template}
        empty={null}
        columns={[
          ["Template", (pool) => <b class="clip">{pool.template.split("@")[0]}</b>],
          ["Team", (pool) => <span class="clip">{teamOf(pool)}</span>],
          ["Pool", (pool) => <Depth pool={pool} />, "wide"],
          ["Bounds", ({ min, max }) => `${min}–${max}`, "number"],
          ["", (pool) => <ResizeButton pool={pool} />, "actions"],
        ]}
      />
    </Card>
  );
}
