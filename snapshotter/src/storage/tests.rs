use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rand::{RngCore, SeedableRng};
use simmer_runtime::saved::Damaged;
use tempfile::TempDir;

use super::{Blob, CHUNK, Storage, Upload};

const SCOPE: &str = "sandboxes/a";

struct Setting(TempDir);

impl Setting {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("bucket")).unwrap();
        Self(folder)
    }

    fn host(&self, name: &str, key: u8, cache_bytes: u64) -> Arc<Storage> {
        let url = format!("file://{}/bucket", self.0.path().display());
        Storage::open(&url, "one", [key; 32], &self.0.path().join(name), cache_bytes).unwrap()
    }

    fn objects(&self) -> Vec<PathBuf> {
        let entries =
            fs::read_dir(self.0.path().join("bucket/one").join(SCOPE)).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    async fn upload(&self, host: &Arc<Storage>, content: &[u8], base: Option<&Blob>) -> Upload {
        let path = self.0.path().join("file");
        fs::write(&path, content).unwrap();
        host.upload(SCOPE, vec![("disk", path)], base).await.unwrap()
    }

    async fn download(&self, host: &Arc<Storage>, blob: &Blob) -> anyhow::Result<Vec<u8>> {
        let folder = tempfile::tempdir().unwrap();
        host.download(blob, &folder.path().join("to")).await?;
        Ok(fs::read(folder.path().join("to/disk")).unwrap())
    }
}

/// Three chunks of noise, one of zeros, and a short one.
fn content() -> Vec<u8> {
    let mut content = vec![0; 4 * CHUNK + 5];
    rand::rngs::StdRng::seed_from_u64(1).fill_bytes(&mut content[..3 * CHUNK]);
    content[4 * CHUNK + 4] = 1;
    content
}

#[tokio::test]
async fn a_second_upload_sends_what_changed_and_a_late_delete_harms_no_later_one() {
    let (setting, first) = (Setting::new(), content());
    let (a, b) = (setting.host("a", 1, 0), setting.host("b", 1, 0));
    let one = setting.upload(&a, &first, None).await;
    assert_eq!(setting.objects().len(), 5);
    let mut second = first.clone();
    second[CHUNK] ^= 1;
    let two = setting.upload(&a, &second, Some(&one.blob)).await;
    assert_eq!(setting.objects().len(), 7);
    assert!(setting.download(&b, &two.blob).await.unwrap() == second);

    // The next owner goes back to the content that the first is about to delete.
    let three = setting.upload(&b, &first, Some(&two.blob)).await;
    a.drop_superseded(two).await.unwrap();
    let blob = three.blob.clone();
    b.drop_superseded(three).await.unwrap();
    assert_eq!(setting.objects().len(), 5);
    assert!(setting.download(&a, &blob).await.unwrap() == first);

    a.remove_if_older(SCOPE, Duration::from_secs(60)).await.unwrap();
    assert_eq!(a.scopes("sandboxes").await.unwrap(), ["a"]);
    a.remove_if_older(SCOPE, Duration::ZERO).await.unwrap();
    assert_eq!(setting.objects().len(), 0);
}

#[tokio::test]
async fn a_changed_swapped_or_missing_object_is_refused_and_so_is_another_key() {
    let setting = Setting::new();
    let (host, cached) = (setting.host("a", 1, 0), setting.host("b", 1, 1 << 30));
    let blob = setting.upload(&host, &content(), None).await.blob;
    let is_refused = async |host| setting.download(host, &blob).await.unwrap_err().is::<Damaged>();
    let stranger = setting.host("c", 2, 0);
    assert!(is_refused(&stranger).await);
    setting.download(&cached, &blob).await.unwrap();

    let objects = setting.objects();
    for (path, other) in objects.iter().zip(objects.iter().cycle().skip(1)) {
        let whole = fs::read(path).unwrap();
        let mut changed = whole.clone();
        changed[whole.len() / 2] ^= 1;
        for wrong in [changed, fs::read(other).unwrap(), Vec::new()] {
            fs::write(path, wrong).unwrap();
            assert!(is_refused(&host).await);
        }
        fs::remove_file(path).unwrap();
        assert!(is_refused(&host).await);
        fs::write(path, whole).unwrap();
    }
    for copy in fs::read_dir(setting.0.path().join("b")).unwrap() {
        fs::write(copy.unwrap().path(), "a damaged copy is fetched again").unwrap();
    }
    assert!(setting.download(&cached, &blob).await.unwrap() == content());
}

#[tokio::test]
async fn the_cache_keeps_to_its_limit() {
    let (setting, mut content) = (Setting::new(), vec![0; 32 * CHUNK]);
    rand::rngs::StdRng::seed_from_u64(1).fill_bytes(&mut content);
    setting.upload(&setting.host("a", 1, 16 * CHUNK as u64), &content, None).await;
    let copies = fs::read_dir(setting.0.path().join("a")).unwrap();
    let bytes: u64 = copies.map(|copy| copy.unwrap().metadata().unwrap().len()).sum();
    assert!(bytes <= 16 * CHUNK as u64, "{bytes}");
}

#[tokio::test]
async fn an_upload_that_failed_goes_on_from_what_it_had_sent() {
    let (setting, content) = (Setting::new(), content());
    let (host, folder) = (setting.host("a", 1, 0), setting.0.path());
    fs::write(folder.join("file"), &content).unwrap();
    let files = vec![("disk", folder.join("file")), ("missing", folder.join("missing"))];
    assert!(host.upload(SCOPE, files, None).await.is_err());
    assert_eq!(setting.objects().len(), 4);

    let upload = setting.upload(&host, &content, None).await;
    assert_eq!(setting.objects().len(), 5, "only the index was missing");
    let blob = upload.blob.clone();
    host.drop_superseded(upload).await.unwrap();
    assert!(setting.download(&host, &blob).await.unwrap() == content);
}
