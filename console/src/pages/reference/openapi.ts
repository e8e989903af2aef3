export interface Schema {
  $ref?: string;
  type?: string | string[];
  description?: string;
  enum?: string[];
  items?: Schema;
  properties?: Record<string, Schema>;
  additionalProperties?: Schema | boolean;
  required?: string[];
  oneOf?: Schema[];
  allOf?: Schema[];
}

export interface Body {
  content?: Record<string, { schema?: Schema }>;
}

export interface Operation {
  summary: string;
  parameters: { name: string; in: string }[];
  requestBody?: Body;
  responses: Record<string, Body>;
}

export interface Api {
  paths: Record<string, Record<string, Operation>>;
  components: { schemas: Record<string, Schema> };
}

export interface Property {
  name: string;
  schema: Schema;
  isRequired: boolean;
}

const nameIn = (reference: string): string => reference.slice(reference.lastIndexOf("/") + 1);

const resolve = (api: Api, schema: Schema): Schema =>
  (schema.$ref && api.components.schemas[nameIn(schema.$ref)]) || schema;

/** As TypeScript would write it, less `null`. */
export function typeOf(api: Api, schema: Schema): string {
  const { enum: values, items, oneOf, additionalProperties: each, type } = resolve(api, schema);
  if (values) return values.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.$ref) return nameIn(schema.$ref);
  if (items) return `${typeOf(api, items)}[]`;
  if (typeof each === "object") return `{ [key]: ${typeOf(api, each)} }`;
  return (oneOf?.map((one) => typeOf(api, one)) ?? [type ?? "object"].flat())
    .filter((name) => name && name !== "null")
    .join(" | ");
}

/** The fields of an object, or of the objects in a list. */
export function propertiesOf(api: Api, schema: Schema): Property[] {
  const { properties = {}, required, items, allOf, oneOf } = resolve(api, schema);
  const parts = items ? [items] : (allOf ?? oneOf ?? []);
  const own = Object.entries(properties).map(([name, schema]) => ({
    name,
    schema,
    isRequired: required?.includes(name) ?? false,
  }));
  return [...own, ...parts.flatMap((part) => propertiesOf(api, part))];
}

export const describe = (schema: Schema): string =>
  schema.description ?? schema.oneOf?.find((one) => one.description)?.description ?? "";
