//! What a paused tenant costs when one of its processes holds 50 MiB.

use std::time::Duration;

use crate::bench::args::Backend;
use crate::bench::findings::Findings;
use crate::bench::host::{self, MIB};
use crate::bench::series::Series;
use crate::bench::settings::Settings;
use crate::bench::tenant::{FROM_DISK, FROM_MEMORY, Tenant};
use crate::bench::workload::Workload;
use crate::bench::{Bench, processes};
use crate::table::Table;

/// Random bytes, which neither compress nor look like untouched pages.
pub const HOLD: &str = "python3 -c '
import os, signal
held = os.urandom(50 << 20)
child = os.fork()
if child:
    print(child)
else:
    signal.pause()
' > holder.pid || exit";
pub const STILL_HELD: &str = "read -r pid < holder.pid && kill -0 $pid || exit";

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let gateway = bench.gateway(Settings::pool(0)).await?;
    let (disk_before, memory_before) = (gateway.folder.disk_bytes()?, host::memory()?);
    let hold = Workload::Echo.program(0).after(HOLD);
    let tenant = Tenant::create(bench, &gateway, 1.0, &hold).await?;
    let pid = tenant.pid().await?;

    let mut table = Table::new(["MiB", "PSS", "host page cache", "disk"]);
    let mut measure = |state: &str| {
        let pss = processes::total_pss(&processes::trees([pid])?);
        let cache = host::memory()?.page_cache - memory_before.page_cache;
        let disk = gateway.folder.disk_bytes()? - disk_before;
        let cells = [("PSS", pss), ("page cache", cache), ("disk", disk)]
            .map(|(name, bytes)| found.figure(format!("{state}: {name}, MiB"), bytes / MIB));
        table.row(std::iter::once(state.to_owned()).chain(cells));
        anyhow::Ok(())
    };
    tenant.paused_in_memory().await?;
    bench.pace.sleep(Duration::from_millis(500)).await?;
    measure("Paused in memory")?;
    let saves_memory = bench.args.backend != Backend::Namespace;
    if saves_memory {
        tenant.put_on_disk().await?;
        bench.pace.sleep(Duration::from_millis(500)).await?;
        measure("Paused on disk")?;
    }

    let mut wake = Series::default();
    wake.time(tenant.exec(
        &Workload::Echo.program(1).after(STILL_HELD),
        if saves_memory { FROM_DISK } else { FROM_MEMORY },
    ))
    .await;
    found.keep("the process is there after a wake", &wake.finish());
    found.note(
        "PSS is that of the tenant's processes, or of its VMM. Page cache is the whole machine's \
         growth, and disk the data folder's. A wake then checks that the process is still there.",
    );
    if !saves_memory {
        found.note("On this backend a process's own memory leaves RAM only if the host has swap.");
    }
    found.table(&table);
    Ok(())
}
