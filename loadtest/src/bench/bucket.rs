//! An S3 bucket, served by SeaweedFS.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

use super::pace::{LONGEST_WAIT, Pace};
use super::service::Service;
use crate::client::{self, Client};

const NAME: &str = "bench";
const ENDPOINT: &str = "http://127.0.0.1:8333";
/// What a gateway needs to reach it.
pub const VARIABLES: [(&str, &str); 4] = [
    ("AWS_ENDPOINT", ENDPOINT),
    ("AWS_ACCESS_KEY_ID", NAME),
    ("AWS_SECRET_ACCESS_KEY", NAME),
    ("AWS_REGION", "us-east-1"),
];

/// Its parts talk over sockets with fixed names in `/tmp`, which another SeaweedFS on the machine
/// would share. So its folder becomes its `/tmp`, once the program, which may be there, is open.
const SERVE: &str = r#"exec 3<"$0" && mount --bind . /tmp && cd /tmp &&
    exec /proc/self/fd/3 -logtostderr server -ip=127.0.0.1 -dir=/tmp -s3 -s3.config=s3.json \
        -master.volumeSizeLimitMB=256 -volume.max=64"#;

/// It trusts whoever reaches its fixed ports, so it is for a network namespace of one's own.
pub struct Bucket {
    client: Client,
    _service: Service,
}

pub struct Object {
    pub key: String,
    pub bytes: u64,
}

pub fn url(prefix: &str) -> String {
    format!("s3://{NAME}/{prefix}")
}

impl Bucket {
    pub async fn start(
        weed: &Path,
        folder: &Path,
        log: PathBuf,
        pace: &Pace,
    ) -> anyhow::Result<Self> {
        fs::create_dir(folder)?;
        let keys = [json!({"accessKey": NAME, "secretKey": NAME})];
        let gateways = json!({"name": NAME, "credentials": keys, "actions": ["Admin"]});
        // This lets the benchmark's own requests go without a signature.
        let anyone = json!({"name": "anonymous", "actions": ["Admin"]});
        fs::write(folder.join("s3.json"), json!({"identities": [gateways, anyone]}).to_string())?;
        let mut server = Command::new("unshare");
        server.args(["--mount", "sh", "-c", SERVE]).arg(weed).current_dir(folder);

        let client = Client::new(ENDPOINT, None, LONGEST_WAIT)?;
        let put = |path| client::call(client.request(Method::PUT, path).body(""));
        // The first write makes the bucket's volumes, which no upload should be charged for. It
        // fails if it comes before they are announced.
        let first = || client.request(Method::PUT, &[NAME, "first"]).body(vec![0; 1 << 20]);
        let answers = async || {
            let _ = put(&[NAME]).await;
            client::call(first()).await.is_ok()
        };
        let service =
            Service::start("SeaweedFS", &mut server, (log, Signal::KILL), pace, answers).await?;
        Ok(Self { client, _service: service })
    }

    pub async fn list(&self, prefix: &str) -> anyhow::Result<Vec<Object>> {
        let mut objects = Vec::<Object>::new();
        loop {
            let after = objects.last().map_or("", |object| &object.key);
            let request = self.client.get(&[NAME]).query(&[("prefix", prefix), ("marker", after)]);
            let page = client::send(request).await?.text().await?;
            objects.extend(page.split("<Contents>").skip(1).filter_map(object));
            if element(&page, "IsTruncated") != Some("true") {
                return Ok(objects);
            }
        }
    }
}

fn object(xml: &str) -> Option<Object> {
    Some(Object { key: element(xml, "Key")?.into(), bytes: element(xml, "Size")?.parse().ok()? })
}

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}
