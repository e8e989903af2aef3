export interface Schema {
  $ref?: string;
  type?: string | string[];
  description?: string;
  example?: object;
  enum?: string[];
  items?: Schema;
  properties?: Record<string, Schema>;
  additionalProperties?: Schema | boolean;
  required?: string[];
  oneOf?: Schema[];
  allOf?: Schema[];
}

export interface Body {
  description?: string;
  content?: Record<string, { schema?: Schema }>;
}

export interface Parameter {
  name: string;
  in: "path" | "query" | "header";
  required: boolean;
  description: string;
  example: string | number | boolean;
  schema: Schema;
}

export interface Operation {
  summary: string;
  /** Who may call it. */
  description: string;
  security: object[];
  parameters: Parameter[];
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

export const resolve = (api: Api, schema: Schema): Schema =>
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

/** The fields of an object, or of the objects in a list or a map. */
export function propertiesOf(api: Api, schema: Schema): Property[] {
  const {
    properties = {},
    required,
    items,
    additionalProperties: each,
    allOf,
    oneOf,
    description,
  } = resolve(api, schema);
  const parts = items ? [items] : typeof each === "object" ? [each] : (allOf ?? oneOf ?? []);
  // One of several alternatives is described as a whole, and is never needed by itself.
  const isVariant = !schema.$ref && Object.keys(properties).length === 1;
  const own = Object.entries(properties).map(([name, schema]) => ({
    name,
    schema: isVariant ? { description, ...schema } : schema,
    isRequired: !isVariant && (required?.includes(name) ?? false),
  }));
  return [...own, ...parts.flatMap((part) => propertiesOf(api, part))];
}

export const MAX_DEPTH = 4;

/** Gives the names of a route's parameters and of the fields that it takes and gives. */
export function namesIn(api: Api, { parameters, requestBody, responses }: Operation): string[] {
  const within = (schema: Schema, depth: number): string[] =>
    depth < MAX_DEPTH
      ? propertiesOf(api, schema).flatMap(({ name, schema }) => [name, ...within(schema, depth + 1)])
      : [];
  const replies = Object.entries(responses).flatMap(([status, body]) => (status === "default" ? [] : [body]));
  const schemas = [requestBody, ...replies].flatMap((body) => Object.values(body?.content ?? {}));
  return [...parameters.map(({ name }) => name), ...schemas.flatMap(({ schema = {} }) => within(schema, 0))];
}

export const describe = (schema: Schema): string =>
  schema.description ?? schema.oneOf?.find((one) => one.description)?.description ?? "";
