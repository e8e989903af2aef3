//! The OpenAPI document, made from the route table.

mod parameters;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::table::{Route, Table, Who};

/// Describes the routes that are not under `left_out`.
pub fn document(table: &Table, left_out: &[&str]) -> Value {
    let (mut paths, mut schemas) = (json!({}), BTreeMap::new());
    let is_shown = |route: &&Route| !left_out.iter().any(|prefix| route.path.starts_with(prefix));
    for route in table.routes.iter().filter(is_shown) {
        paths[&route.path][route.method.as_str().to_lowercase()] = operation(route);
        for (name, schema) in &route.schemas {
            let is_unique = schemas.insert(name, schema).is_none_or(|other| other == schema);
            assert!(is_unique, "two schemas are named {name}");
        }
    }
    let header = |name| json!({"type": "apiKey", "in": "header", "name": name});
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Simmer", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": header("X-API-Key"), "token": header("X-Access-Token")},
        },
    })
}

fn operation(route: &Route) -> Value {
    let key = json!({"key": []});
    let (who, security) = match route.who {
        Who::Anyone => ("It needs no key.", json!([])),
        Who::Monitor => (
            "It needs an admin key, except on a loopback listener with no proxy before it.",
            json!([{}, key]),
        ),
        Who::Key | Who::KeyOrVolume => {
            ("It needs a key, and acts for that key's team.", json!([key]))
        }
        Who::KeyOrToken => (
            "It needs a key of the sandbox's team, or the sandbox's access token.",
            json!([key, {"token": []}]),
        ),
        Who::Admin => ("It needs an admin key.", json!([key])),
    };
    let mut operation = route.operation.clone();
    (operation["description"], operation["security"]) = (who.into(), security);
    operation["parameters"] = parameters::of(route).into();
    operation
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::api::{dialects, table};

    /// The description of a field that may be null is on its other alternative.
    fn is_described(field: &Value) -> bool {
        field["description"].is_string()
            || field["oneOf"].as_array().is_some_and(|all| all.iter().any(is_described))
    }

    struct Walk<'a> {
        document: &'a Value,
        seen: BTreeSet<&'a str>,
        faults: BTreeSet<String>,
    }

    impl<'a> Walk<'a> {
        fn schema(&mut self, within: &str, schema: &'a Value) {
            if let Some(target) = schema["$ref"].as_str().filter(|it| self.seen.insert(it)) {
                self.schema(target, self.document.pointer(&target[1..]).unwrap());
            }
            let fields = schema["properties"].as_object();
            let is_object = schema["type"].to_string().contains("object");
            if is_object && fields.is_none() && !schema["additionalProperties"].is_object() {
                self.faults.insert(format!("{within} has an object of no shape"));
            }
            for (name, field) in fields.into_iter().flatten() {
                // The one field of a variant is described by the variant.
                let is_variant = fields.unwrap().len() == 1 && is_described(schema);
                if !is_described(field) && !is_variant {
                    self.faults.insert(format!("{within}.{name} has no description"));
                }
                self.schema(within, field);
            }
            let alternatives =
                ["oneOf", "allOf"].into_iter().flat_map(|key| schema[key].as_array()).flatten();
            for inner in alternatives.chain([&schema["items"], &schema["additionalProperties"]]) {
                if inner.is_object() {
                    self.schema(within, inner);
                }
            }
        }
    }

    #[test]
    fn every_input_is_described_and_every_body_has_an_example() {
        let document = &document(&table(), &dialects());
        let mut walk = Walk { document, seen: BTreeSet::new(), faults: BTreeSet::new() };
        for (path, methods) in document["paths"].as_object().unwrap() {
            for operation in methods.as_object().unwrap().values() {
                for parameter in operation["parameters"].as_array().unwrap() {
                    if !is_described(parameter) || parameter["example"].is_null() {
                        walk.faults.insert(format!("{path}: {} is bare", parameter["name"]));
                    }
                }
                let body = &operation["requestBody"]["content"]["application/json"]["schema"];
                let Some(target) = body["$ref"].as_str() else { continue };
                if !document.pointer(&target[1..]).unwrap()["example"].is_object() {
                    walk.faults.insert(format!("{target} has no example"));
                }
                walk.schema(path, body);
            }
        }
        assert!(walk.seen.len() > 40 && walk.faults.is_empty(), "{:#?}", walk.faults);
    }
}
