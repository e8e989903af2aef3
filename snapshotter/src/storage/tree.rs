//! Whole folders, as tar archives.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use simmer_runtime::{Scratch, blocking, disk};

use super::{Blob, Storage};

const ARCHIVE: &str = "tar";

/// GNU tar, which keeps holes, hard links, whiteouts and extended attributes.
pub fn tar(folder: &Path) -> Command {
    let mut tar = Command::new("tar");
    tar.args(["--numeric-owner", "--xattrs", "--xattrs-include=*", "--directory"]).arg(folder);
    tar
}

impl Storage {
    pub async fn upload_tree(
        self: &Arc<Self>,
        scope: &str,
        folder: &Path,
        spare: Scratch,
    ) -> Result<Blob> {
        let mut pack = tar(folder);
        pack.args(["--create", "--sparse", "--file"]).arg(&*spare).arg(".");
        blocking(move || {
            let packed = pack.output()?;
            let complaint = String::from_utf8_lossy(&packed.stderr);
            // 1 is for a file that changed meanwhile, which a new link to it counts as.
            anyhow::ensure!(
                matches!(packed.status.code(), Some(0 | 1)),
                "tar failed: {}",
                complaint.trim()
            );
            Ok(())
        })
        .await?;
        Ok(self.upload(scope, vec![(ARCHIVE, spare.to_path_buf())], None).await?.blob)
    }

    /// Makes the folder `to`, flushed.
    pub async fn download_tree(
        self: &Arc<Self>,
        blob: &Blob,
        to: &Path,
        spare: Scratch,
    ) -> Result<()> {
        self.download(blob, &spare).await?;
        let to = to.to_owned();
        blocking(move || {
            fs::create_dir(&to)?;
            disk::run(
                tar(&to)
                    .args(["--extract", "--same-permissions", "--file"])
                    .arg(spare.join(ARCHIVE)),
            )?;
            Ok(rustix::fs::syncfs(fs::File::open(to)?)?)
        })
        .await
    }
}
