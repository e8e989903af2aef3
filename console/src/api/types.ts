// The parts of the gateway's replies that the console reads. /openapi.json has them in full.

export interface Identity {
  key_id: string;
  key_name: string;
  team_id: string;
  team_name: string;
  admin: boolean;
  backend: string;
  version: string;
}

export const STATUSES = ["active", "resuming", "pausing", "paused"] as const;
export type Status = (typeof STATUSES)[number];
export type Census = Record<Status, number>;

export const SOURCES = ["warm", "cold", "resume", "active"] as const;
export type Source = (typeof SOURCES)[number];

export interface Activation {
  source: Source;
  ms: number;
  woken_from?: string;
  memory_preserved?: boolean;
  prestarted?: boolean;
}

export interface Sandbox {
  id: string;
  name: string;
  status: Status;
  backend: string;
  template: string;
  template_version: string;
  upgrade_pending: boolean;
  mounts: Mount[];
  after_restart: string[];
  created_at: string;
  vcpu_count: number;
  memory_mib: number;
  disk_mib: number;
  metadata: Record<string, string>;
  network: { allow_out: string[]; deny_out: string[] };
  secrets: { env_key: string; secret_name: string; revoked: boolean }[];
  tenant: string | null;
  workspace: string | null;
  idle_pause_seconds: number | null;
  timeout_seconds: number | null;
  auto_delete_at: string | null;
  paused_in: string | null;
  host: string | null;
  uploaded_at: string | null;
  recovered_from: string | null;
  rescued_snapshot_id: string | null;
  oom_kills: number;
  warning: string | null;
  activation?: Activation;
}

export interface WorkspaceVersion {
  version: number;
  label: string | null;
  size_bytes: number;
  created_at: string;
}

export interface Mount {
  workspace: string;
  path: string;
  version: number | null;
}

export interface Upgraded {
  upgraded: boolean;
  hiding: string[];
  hiding_count: number;
}

export interface Service {
  name: string;
  command: string;
  restart: string;
  keep_awake: boolean;
  status: string;
  restarts: number;
  last_exit: { exit_code: number; signal: string | null; out_of_memory: boolean; at: string } | null;
}

export interface ScheduledRun {
  due_at: string;
  exit_code: number | null;
  timed_out: boolean;
  stdout: string;
  stderr: string;
  error: string | null;
}

export interface Schedule {
  name: string;
  cron: string;
  timezone: string;
  command: string;
  next_at: string | null;
  runs: ScheduledRun[];
}

/** It has the names that it is grouped by. */
export interface UsageRow {
  tenant?: string | null;
  sandbox_id?: string | null;
  template?: string;
  day?: string;
  cpu_seconds: number;
  active_seconds: number;
  memory_mib_seconds: number;
  disk_mib_hours: number;
  egress_bytes: number;
  runs: number;
}

export interface SandboxEvent {
  id: string;
  at: string;
  type: string;
  sandbox_id: string;
  tenant: string | null;
  data: Record<string, unknown>;
}

export interface Webhook {
  id: string;
  url: string;
  events: string[];
  pending: number;
  last_error: string | null;
}

export interface Found {
  sandboxes: Sandbox[];
  total: number;
  states: Census;
}

/** The last event of an exec's stream. */
export interface Finished {
  finished: true;
  exit_code: number;
  timed_out?: boolean;
  out_of_memory?: boolean;
  signal?: string | null;
  limit_hit?: string | null;
  usage?: Usage | null;
  compile?: { exit_code: number; cached: boolean; usage: Usage | null };
  activation?: Activation;
  error?: string;
}

export interface Usage {
  cpu_ms: number;
  wall_ms: number;
  peak_memory_kib: number;
}

export interface Toolchain {
  name: string;
  version: string;
}

export interface Pool {
  template: string;
  ready: number;
  starting: number;
  target: number;
  min: number;
  max: number;
  error: string | null;
}

export interface Host {
  id: string | number;
  name: string;
  address: string | null;
  status: "up" | "draining" | "drained" | "stopped" | "down";
  is_lead: boolean;
  is_self: boolean;
  version: string;
  backend: string;
  sandboxes: number;
  warm: number;
  memory_used: number;
  memory_budget: number;
  seen_ms_ago: number;
}

export interface Spread {
  count: number;
  p50_ms: number | null;
  p90_ms: number | null;
  p99_ms: number | null;
}

export interface Overview {
  seconds: number;
  bounds_ms: number[];
  activations: Spread;
  sources: (Spread & { source: Source; buckets: number[] })[];
  points: (Spread & { at_ms: number; seconds: number; cold: number; ready: number; target: number })[];
  pools: (Pool & { warm: number; cold: number })[];
  refused: number;
  sandboxes: Census & { warm: number; ephemeral: number };
  memory: { budget: number; used: number; promised: number; host_total: number; host_available: number };
}

export interface Folder {
  path: string;
  total: number;
  entries: Entry[];
}

export interface Entry {
  name: string;
  kind: "file" | "folder" | "other";
  link: string | null;
  size: number;
  mode: number;
  owner: string;
  modified_at: string;
}

export interface NetworkEvent {
  id: number;
  ts: string;
  host: string | null;
  dst_ip: string | null;
  dst_port: number;
  verdict: "allowed" | "blocked" | "failed";
  match_rule: string | null;
  error_code: string | null;
  bytes_sent: number;
  bytes_recv: number;
  method: string | null;
  path: string | null;
  status: number | null;
}

export interface Port {
  port: number;
  access: "public" | "private";
  url: string;
  tenant_url: string | null;
  tenant_access: "public" | "private" | null;
}

export interface Workspace {
  name: string;
  size_mib: number;
  attached_to: string | null;
  created_at: string;
}

export interface Snapshot {
  id: string;
  sandbox_id: string;
  name: string | null;
  size_bytes: number;
  memory_preserved: boolean;
  created_at: string;
}

export interface Template {
  id: string;
  name: string;
  team_id: string;
  status: string;
  version?: string | null;
  vcpu: number;
  memory_mib: number;
  disk_mib: number;
  size_bytes?: number | null;
  built_at?: string | null;
  latest_build_id?: string | null;
  source?: { dockerfile: string };
  error_message?: string | null;
}

export interface Tag {
  tag: string;
  build_id: string;
}

export interface Build {
  id: string;
  status: string;
  created_at: string;
  started_at?: string | null;
  finalized_at?: string | null;
  error_message?: string | null;
}

export interface Secret {
  id: string;
  name: string;
  provider_shortcut: string | null;
  auth_config: {
    type?: string;
    header?: string;
    prefix?: string;
    username?: string;
    headers?: Record<string, string>;
  };
  hosts: string[];
  updated_at: string;
  last_used_at: string | null;
}

export interface Key {
  id: string;
  name: string;
  team_id: string;
  admin: boolean;
  revoked: boolean;
  created_at: string;
}

export interface Team {
  id: string;
  name: string;
  max_sandboxes: number | null;
  max_memory_mib: number | null;
  max_disk_mib: number | null;
  requests_per_second: number | null;
}

export interface AuditEntry {
  id: number;
  at: string;
  team_id: string;
  actor: string;
  actor_name: string | null;
  action: string;
  target: string | null;
  sandbox_name: string | null;
  status: number;
}
