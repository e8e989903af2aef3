//! What the three dialects do alike.

use simmer_judge::{Caller, Invocation, Process, Program};
use simmer_pool::Session;
use simmer_protocol::{Limits, Manner};

use crate::call::Call;
use crate::error::Result;

/// None of them can name a template, so the operator does.
pub async fn caller(call: &Call) -> Result<Caller> {
    crate::ops::caller(call, call.app.runner.template.as_deref()).await
}

/// Their clients send limits that they have never chosen, so one above the sandbox's is no error.
fn within_sandbox(limits: Limits, session: &Session) -> Limits {
    Limits {
        memory_kib: limits
            .memory_kib
            .filter(|kib| *kib < u64::from(session.resources.memory_mib) << 10),
        processes: limits.processes.filter(|count| *count < session.resources.pids.into()),
        ..limits
    }
}

/// Waits for a turn, and starts the program in a fresh sandbox.
pub async fn start(
    call: &Call,
    caller: &Caller,
    program: &Program,
    invocation: Invocation,
) -> Result<Process> {
    let session =
        call.app.runner.lender.lend(caller, program.interpreter(), Default::default()).await?;
    let (limits, manner) = (
        within_sandbox(invocation.limits, &session),
        Manner { excuses_waiting: true, ..invocation.manner },
    );
    Ok(program.start(session, Invocation { limits, manner, ..invocation }).await?)
}
