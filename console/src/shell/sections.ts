import type { FunctionComponent } from "preact";
import type { Identity } from "../api/types";
import { Audit } from "../pages/audit";
import { Events } from "../pages/events/events";
import { Hosts } from "../pages/hosts";
import { Keys } from "../pages/keys";
import { Overview } from "../pages/overview/overview";
import { Playground } from "../pages/playground/playground";
import { Reference } from "../pages/reference/reference";
import { SandboxPage } from "../pages/sandbox/sandbox";
import { Sandboxes, Tenants } from "../pages/sandboxes/list";
import { Secrets } from "../pages/secrets";
import { AllSnapshots } from "../pages/snapshots";
import { Templates } from "../pages/templates/list";
import { TemplatePage } from "../pages/templates/template";
import { Usage } from "../pages/usage/usage";
import { Workspaces } from "../pages/workspaces";
import type { IconName } from "../ui/icon";

type View = FunctionComponent<{ me: Identity; id: string }>;

interface Section {
  /** The first part of its address. */
  name: string;
  title: string;
  icon: IconName;
  View: View;
  /** For an address with a second part. */
  Item?: View;
}

const SECTIONS: Section[] = [
  { name: "", title: "Overview", icon: "pulse", View: Overview },
  { name: "playground", title: "Playground", icon: "play", View: Playground },
  { name: "sandboxes", title: "Sandboxes", icon: "box", View: Sandboxes, Item: SandboxPage },
  { name: "tenants", title: "Tenants", icon: "people", View: Tenants, Item: SandboxPage },
  { name: "templates", title: "Templates", icon: "layers", View: Templates, Item: TemplatePage },
  { name: "snapshots", title: "Snapshots", icon: "camera", View: AllSnapshots },
  { name: "workspaces", title: "Workspaces", icon: "folder", View: Workspaces },
  { name: "usage", title: "Usage", icon: "bars", View: Usage },
  { name: "events", title: "Events", icon: "bell", View: Events },
  { name: "hosts", title: "Hosts", icon: "rack", View: Hosts },
  { name: "secrets", title: "Secrets", icon: "lock", View: Secrets },
  { name: "keys", title: "Keys", icon: "key", View: Keys },
  { name: "audit", title: "Audit log", icon: "list", View: Audit },
  { name: "reference", title: "API reference", icon: "code", View: Reference },
];

export const sectionsFor = (me: Identity): Section[] =>
  SECTIONS.filter(({ name }) => me.admin || !["hosts", "keys"].includes(name));
