//! A sandbox that mounts the bucket.

use serde_json::json;

use super::site::{Bucket, Network};
use crate::harness::{Backend, Gateway, not_on};
use crate::network::world::ip;

const ADDRESS: &str = "10.77.0.1";

#[apply(case)]
async fn s3fs_reads_and_writes_a_bucket() {
    if !not_on(Backend::Namespace, "nothing may be mounted") {
        return;
    }
    let _network = Network::loopback();
    ip(&format!("addr add {ADDRESS}/32 dev lo"));
    let Some(bucket) = Bucket::s3(ADDRESS).await else { return };
    let gateway = Gateway::builder().no_pool().config(&format!("egress.open = ['{ADDRESS}']"));
    let gateway = gateway.start().await;
    let keys = json!({"AWSACCESSKEYID": "simmer", "AWSSECRETACCESSKEY": "only-for-tests"});
    let sandbox = gateway.create(json!({"env_vars": keys})).await;
    let options = format!("url=http://{ADDRESS}:8333,use_path_request_style");
    // gVisor does not wait for the flush at a close. With one thread, the next call does.
    sandbox.sh(&format!("mkdir /s3 && s3fs -s simmer /s3 -o {options}")).await;
    assert_eq!(sandbox.sh("cat /s3/probe").await, "probe");
    sandbox.sh("echo short >/s3/short && seq 100000 >/s3/long && ls /s3").await;
    assert_eq!(bucket.get("/simmer/short"), "short\n");
    assert_eq!(bucket.get("/simmer/long").lines().count(), 100_000);
    assert_eq!(sandbox.sh("rm /s3/short && ls /s3").await, "long\nprobe");
}
