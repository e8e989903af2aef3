//! Tables for a terminal or a web page. Cells are always plain text.

use std::fmt;

use crate::stats::Summary;

/// The first column names the row and is aligned left; the others are aligned right.
#[derive(Debug, Clone)]
pub struct Table {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { header: header.into_iter().map(Into::into).collect(), rows: Vec::new() }
    }

    /// One row of percentiles for each named summary.
    pub fn of_summaries<'a>(
        title: &str,
        rows: impl IntoIterator<Item = (&'a str, &'a Summary)>,
    ) -> Self {
        let mut table = Self::new(std::iter::once(title).chain(Summary::COLUMNS));
        for (name, summary) in rows {
            table.row(std::iter::once(name.to_owned()).chain(summary.cells()));
        }
        table
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        let mut row: Vec<_> = cells.into_iter().map(|cell| printable(&cell.into())).collect();
        row.resize(self.header.len(), String::new());
        self.rows.push(row);
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Padded, so that it also reads well in a terminal.
    pub fn to_markdown(&self) -> String {
        let escape = |cells: &Vec<String>| cells.iter().map(|c| c.replace('|', "\\|")).collect();
        let mut escaped =
            Self { header: escape(&self.header), rows: self.rows.iter().map(escape).collect() };
        let rule = (0..self.header.len()).map(|column| if column == 0 { "---" } else { "--:" });
        escaped.rows.insert(0, rule.map(String::from).collect());
        escaped.lines(" | ").map(|line| format!("| {line} |\n")).collect()
    }

    fn lines(&self, separator: &str) -> impl Iterator<Item = String> {
        let lines = || std::iter::once(&self.header).chain(&self.rows);
        let widths: Vec<usize> = (0..self.header.len())
            .map(|column| lines().map(|line| line[column].chars().count()).max().unwrap_or(0))
            .collect();
        lines().map(move |line| {
            let mut text = String::new();
            for (column, (cell, width)) in line.iter().zip(&widths).enumerate() {
                let gap = " ".repeat(width - cell.chars().count());
                text.extend(if column == 0 { ["", cell, &gap] } else { [separator, &gap, cell] });
            }
            text
        })
    }

    pub fn to_html(&self) -> String {
        let line = |tag: &str, cells: &[String]| {
            let cells = cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape_html(cell)));
            format!("<tr>{}</tr>\n", cells.collect::<String>())
        };
        let body: String = self.rows.iter().map(|row| line("td", row)).collect();
        format!("<table>\n{}{body}</table>\n", line("th", &self.header))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines("  ").try_for_each(|line| writeln!(f, "{}", line.trim_end()))
    }
}

/// Replaces control characters, with which text from a server or a file could drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_cells_stay_text() {
        let mut table = Table::new(["name", "n"]);
        table.row(["µ\x1b<b>", "100"]);
        table.row(["x"]);
        assert_eq!(table.to_string(), "name     n\nµ <b>  100\nx\n");
        assert!(table.to_html().contains("<td>µ &lt;b&gt;</td>"));
    }

    #[test]
    fn a_bar_in_a_cell_does_not_split_a_markdown_column() {
        let mut table = Table::new(["name", "n"]);
        table.row(["a|b", "1"]);
        assert_eq!(table.to_markdown(), "| name |   n |\n| ---  | --: |\n| a\\|b |   1 |\n");
    }
}
