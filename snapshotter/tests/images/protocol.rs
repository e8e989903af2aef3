use std::time::Duration;

use crate::images::digest;
use crate::mock::{Mock, ok, reply};
use crate::{Bench, sample};

/// A bench that may pull from the mock, and the name of an image there.
fn bench_for(mock: &Mock) -> (Bench, String) {
    let mut bench = Bench::new();
    bench.options.insecure.push(mock.host.clone());
    (bench, format!("{}/app", mock.host))
}

fn redirect(to: &str, head: &str) -> Vec<u8> {
    reply(&format!("307 Moved\r\nlocation: http://{to}{}", head.split(' ').nth(1).unwrap()), b"")
}

fn is_large(body: &[u8]) -> bool {
    body.len() > 100_000
}

#[tokio::test]
async fn a_token_goes_only_to_the_registry_and_an_unchanged_pull_gets_no_layers() {
    let image = sample("token");
    let tokens = Mock::start(&image, |_, _| ok("", br#"{"access_token": "T"}"#)).await;
    let storage = Mock::start(&image, ok).await;
    let (realm, elsewhere) = (tokens.host.clone(), storage.host.clone());
    let challenge = format!(
        "401 No\r\nwww-authenticate: Bearer realm=\"http://{realm}\",service=s,scope=\"a b\""
    );
    let registry = Mock::start(&image, move |head, body| match head {
        _ if !head.contains("Bearer T") => reply(&challenge, b""),
        _ if head.contains("/blobs/") => redirect(&elsewhere, head),
        _ => ok(head, body),
    });
    let (mut bench, name) = bench_for(&registry.await);
    bench.log_in("me", "a:b");
    bench.pull(&name, "token").await;
    assert_eq!(tokens.count("?service=s&scope=a&scope=b "), 1);
    assert_eq!(tokens.count("Basic bWU6YTpi"), 1);
    assert_eq!((storage.count("GET"), storage.count("authorization")), (3, 0));
    bench.pull(&name, "token").await;
    assert_eq!(storage.count("GET"), 4);
}

#[tokio::test]
async fn redirects_and_token_services_obey_the_route() {
    let image = sample("a");
    let closed = "401 No\r\nwww-authenticate: Bearer realm=\"http://closed.test/\"";
    for (mock, cause) in [
        (Mock::start(&image, |head, _| redirect("closed.test", head)).await, "route is closed"),
        (Mock::start(&image, |_, _| reply(closed, b"")).await, "route is closed"),
        (Mock::start(&image, |_, _| reply("302 Moved\r\nlocation: /", b"")).await, "redirects"),
        (Mock::start(&image, |_, _| ok("", &vec![b' '; 9 << 20])).await, "larger than"),
    ] {
        let (bench, name) = bench_for(&mock);
        bench.refuse(&name, cause).await;
    }
}

#[tokio::test]
async fn busy_registries_and_cut_downloads_are_tried_again() {
    let (mut refusals, mut cuts) = (vec!["503 Busy", "429 Slow\r\nretry-after: 0"], 0);
    let image = sample("again");
    let mock = Mock::start(&image, move |head, body| {
        if let Some(status) = refusals.pop() {
            return reply(status, b"");
        }
        cuts += usize::from(is_large(body));
        match cuts {
            // The second time it also ignores the range.
            1 | 2 if is_large(body) => ok(head, body)[..cuts * 600_000].into(),
            3 if is_large(body) => {
                let range = head.split_once("bytes=").unwrap().1.split_once('-').unwrap().0;
                let status = format!("206 Part\r\ncontent-range: bytes {range}-");
                reply(&status, &body[range.parse().unwrap()..])
            }
            _ => ok(head, body),
        }
    });
    let (bench, name) = bench_for(&mock.await);
    bench.pull(&name, "again").await;
}

#[tokio::test]
async fn whatever_fails_its_digest_is_refused() {
    let image = sample("damaged");
    let pinned = digest(&image.manifest());
    for (blob, at) in image.blobs().into_iter().flat_map(|blob| [(blob.clone(), 0), (blob, 200)]) {
        let mock = Mock::start(&image, move |head, body| {
            let mut body = body.to_vec();
            body[at] ^= u8::from(body == blob);
            ok(head, &body)
        });
        let (bench, name) = bench_for(&mock.await);
        bench.refuse(&format!("{name}@{pinned}"), "fails its digest").await;
    }
}

#[tokio::test]
async fn a_mirror_comes_first_and_sees_no_credentials() {
    let image = sample("mirror");
    let origin = Mock::start(&image, ok).await;
    let mirror = Mock::start(&image, |head, body| match head.contains("/library/") {
        true => ok(head, body),
        false => reply("401 No\r\nwww-authenticate: Basic", b""),
    });
    let (mirror, (mut bench, name)) = (mirror.await, bench_for(&origin));
    let url = format!("http://{}", mirror.host);
    bench.options.mirrors = [("docker.io".into(), url.clone()), (origin.host.clone(), url)].into();
    bench.pull("alpine", "mirror").await;
    bench.log_in("me", "secret");
    bench.pull(&name, "mirror").await;
    assert_eq!((mirror.count("/v2/app/"), mirror.count("authorization")), (1, 0));
}

#[tokio::test]
async fn a_dropped_or_failed_download_leaves_nothing() {
    let image = sample("stall");
    let mock = Mock::start(&image, |head, body| match is_large(body) {
        true => [&ok(head, body)[..1 << 20], b"STALL"].concat(),
        false => ok(head, body),
    });
    let (bench, name) = bench_for(&mock.await);
    let drafts_reach = async |count| {
        let wait = async {
            while bench.count("layers/drafts") != count {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(20), wait).await.unwrap();
    };
    let pull = bench.start(&name);
    drafts_reach(1).await;
    pull.abort();
    drafts_reach(0).await;
    assert_eq!(bench.count("layers"), 1);

    let mock = Mock::start(&image, |head, body| match is_large(body) {
        true => reply("404 Gone", b""),
        false => ok(head, body),
    });
    let (bench, name) = bench_for(&mock.await);
    bench.refuse(&name, "404").await;
}
