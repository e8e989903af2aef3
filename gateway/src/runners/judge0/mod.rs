//! Judge0's dialect, as its version 1.13.1 speaks it. A submission is a job.

mod about;
mod archive;
mod languages;
mod perform;
mod reply;
mod submission;
mod submissions;

pub use self::perform::perform;
pub use self::reply::callback;
pub use self::submissions::KIND;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    // The official SDK looks for its default language in a second edition, at an address of its own.
    for prefix in ["/judge0", "/judge0/extra"] {
        let (first, at) =
            (table.routes.len(), |line: &str| line.replace(' ', &format!(" {prefix}")));
        table
            .add(&at("POST /submissions"), Who::Key, "Submit code", submissions::create)
            .audited_soon();
        table
            .add(
                &at("POST /submissions/batch"),
                Who::Key,
                "Submit several",
                submissions::create_batch,
            )
            .audited_soon();
        table.add(&at("GET /submissions"), Who::Key, "List submissions", submissions::list);
        table.add(&at("GET /submissions/batch"), Who::Key, "Show several", submissions::get_batch);
        table.add(&at("GET /submissions/{token}"), Who::Key, "Show a submission", submissions::get);
        table.add(
            &at("DELETE /submissions/{token}"),
            Who::Key,
            "Delete a submission",
            submissions::delete,
        );
        for path in ["GET /languages", "GET /languages/", "GET /languages/all"] {
            table.add(&at(path), Who::Key, "List the languages", about::languages);
        }
        table.add(&at("GET /languages/{id}"), Who::Key, "Show a language", about::language);
        table.add(&at("GET /statuses"), Who::Key, "List the statuses", about::statuses);
        table.add(&at("GET /about"), Who::Key, "Show the version", about::about);
        table.add(&at("GET /config_info"), Who::Key, "Show the limits", about::config);
        table.add(&at("GET /workers"), Who::Key, "Show the team's queue", about::workers);
        for path in ["POST /authenticate", "POST /authorize"] {
            table.add(&at(path), Who::Key, "Test a key", |_| async { Ok(()) }).audited_soon();
        }
        table.routes[first..].iter_mut().for_each(|route| route.query = &["*"]);
    }
}
