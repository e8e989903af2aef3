//! Statements and rows, in a form that both databases take.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Value {
    Text(Option<String>),
    Number(Option<i64>),
}

impl From<Option<&str>> for Value {
    /// PostgreSQL's text cannot hold NUL. No name has one, so only a lookup or a log is changed.
    fn from(text: Option<&str>) -> Self {
        Self::Text(text.map(|text| text.replace('\0', "\u{fffd}")))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Some(text).into()
    }
}

impl From<Option<i64>> for Value {
    fn from(number: Option<i64>) -> Self {
        Self::Number(number)
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Some(number).into()
    }
}

pub struct Statement {
    pub text: String,
    pub values: Vec<Value>,
}

/// A statement, and the values of its `$1`, `$2` and so on.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::sql::Statement { text: $text.into(), values: vec![$($value.into()),*] }
    };
}
pub(crate) use sql;

impl Statement {
    /// Adds `text`, with a place for `value` where it has a `?`.
    pub fn push(&mut self, text: &str, value: impl Into<Value>) -> &mut Self {
        self.values.push(value.into());
        self.text += &text.replace('?', &format!("${}", self.values.len()));
        self
    }

    /// This is `push`, if there is a value.
    pub fn push_if(&mut self, text: &str, value: &Option<String>) -> &mut Self {
        match value {
            Some(value) => self.push(text, &**value),
            None => self,
        }
    }

    /// `table` is followed by its columns.
    pub fn insert(table: &str, rows: impl IntoIterator<Item = Vec<Value>>, tail: &str) -> Self {
        let mut statement = sql!(format!("INSERT INTO {table} VALUES "));
        for (index, row) in rows.into_iter().enumerate() {
            for (column, value) in row.into_iter().enumerate() {
                let before = match (index, column) {
                    (0, 0) => "(?",
                    (_, 0) => "), (?",
                    _ => ", ?",
                };
                statement.push(before, value);
            }
        }
        statement.text += &format!(") {tail}");
        statement
    }
}

pub struct Row(pub Vec<Value>);

impl Row {
    pub fn text(&self, column: usize) -> Option<String> {
        if let Value::Text(text) = &self.0[column] { text.clone() } else { None }
    }

    pub fn number(&self, column: usize) -> Option<i64> {
        if let Value::Number(number) = self.0[column] { number } else { None }
    }

    pub fn json<T: DeserializeOwned>(&self, column: usize, table: &str) -> Result<T> {
        serde_json::from_str(&self.text(column).unwrap_or_default())
            .with_context(|| format!("a record in {table} is damaged"))
    }
}

/// Runs statements on a connection of either kind, as one transaction. Gives the last one's rows.
macro_rules! run_on {
    ($connection:expr, $begin:expr, $statements:expr) => {
        async {
            use sqlx::{Connection, Row as _};
            use $crate::sql::{Row, Statement, Value};
            let query = |Statement { text, values }: &Statement| {
                // A batch has a text for each size, and would push the others out of the cache.
                let query = sqlx::query(sqlx::AssertSqlSafe(text.clone()));
                values.iter().fold(query.persistent(values.len() < 32), |query, value| match value
                    .clone()
                {
                    Value::Text(text) => query.bind(text),
                    Value::Number(number) => query.bind(number),
                })
            };
            let mut rows = Vec::new();
            if let [only] = $statements {
                rows = query(only).fetch_all(&mut *$connection).await?;
            } else {
                let mut transaction = $connection.begin_with($begin).await?;
                for statement in $statements {
                    rows = query(statement).fetch_all(&mut *transaction).await?;
                }
                transaction.commit().await?;
            }
            let read = rows.iter().map(|row| {
                let value = |column| match row.try_get(column) {
                    Ok(text @ Some(_)) => Ok(Value::Text(text)),
                    Ok(None) => Ok(Value::Number(None)),
                    Err(_) => row.try_get(column).map(Value::Number),
                };
                (0..row.len()).map(value).collect::<sqlx::Result<_>>().map(Row)
            });
            read.collect::<sqlx::Result<Vec<Row>>>()
        }
    };
}
pub(crate) use run_on;
