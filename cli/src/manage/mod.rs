//! Commands that are one call each, shown as a table or as JSON.

pub mod access;
pub mod hosts;
pub mod sandboxes;
pub mod services;
pub mod top;
pub mod usage;
pub mod workspaces;

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;
use simmer_loadtest::table::Table;

use crate::client;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args<C: clap::Subcommand> {
    #[command(subcommand)]
    pub command: C,
    #[command(flatten)]
    pub output: Output,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Output {
    /// Print the gateway's reply as it is
    #[arg(long, global = true)]
    pub json: bool,
    #[command(flatten)]
    pub gateway: client::Args,
}

/// A request, and the fields of its reply to show.
pub struct Call {
    method: Method,
    path: String,
    body: Option<Value>,
    /// A dot in a name leads into a field.
    columns: String,
    /// The field whose items are the rows.
    listed: Option<&'static str>,
}

impl Call {
    pub fn new(method: Method, path: impl Into<String>, columns: &str) -> Self {
        Self { method, path: path.into(), body: None, columns: columns.into(), listed: None }
    }

    pub fn listing(self, field: &'static str) -> Self {
        Self { listed: Some(field), ..self }
    }

    /// Adds its fields to the body, except those that are null.
    pub fn with(self, mut body: Value) -> Self {
        body.as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        Self { body: Some(body), ..self }
    }
}

impl Output {
    pub async fn show(&self, Call { method, path, body, columns, listed }: Call) -> Result<()> {
        let text = self.gateway.call(method, &path, body).await?.text().await?;
        match serde_json::from_str::<Value>(&text) {
            Ok(_) if self.json => println!("{text}"),
            Ok(reply) => {
                print!("{}", table(listed.map_or(&reply, |field| &reply[field]), &columns))
            }
            Err(_) => {}
        }
        Ok(())
    }
}

pub fn table(reply: &Value, columns: &str) -> Table {
    // Some lists come inside a page.
    let list = [reply, &reply["tenants"], &reply["data"]].into_iter().find_map(Value::as_array);
    let cell = |value: &Value| match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::String(_) | Value::Null => "-".into(),
        Value::Array(items) if items.is_empty() => "-".into(),
        other => other.to_string(),
    };
    let mut table = Table::new(columns.split(' ').filter_map(|path| path.rsplit('.').next()));
    for row in list.map_or(std::slice::from_ref(reply), Vec::as_slice) {
        table.row(columns.split(' ').map(|column| {
            cell(row.pointer(&format!("/{}", column.replace('.', "/"))).unwrap_or(&Value::Null))
        }));
    }
    table
}
