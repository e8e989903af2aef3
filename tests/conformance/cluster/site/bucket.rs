//! Object storage: SeaweedFS, or a folder.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use super::server::{Server, is_installed};
use crate::harness::{Builder, Scratch, eventually, host, run};

pub const PORT: u16 = 8333;
const CREDENTIALS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "simmer"), ("AWS_SECRET_ACCESS_KEY", "only-for-tests")];

/// The S3 front is a process of its own, since that restarts far sooner than the volumes do.
pub struct Bucket {
    front: Option<Server>,
    volumes: Option<Server>,
    /// `None` for a folder.
    address: Option<String>,
    home: Scratch,
}

impl Bucket {
    pub fn folder() -> Self {
        Self { front: None, volumes: None, address: None, home: Scratch::new() }
    }

    /// Listens at this address of the thread's network namespace. `None` is a skip.
    pub async fn s3(address: &str) -> Option<Self> {
        if !is_installed("weed") || !is_installed("curl") {
            return None;
        }
        let mut bucket = Self::folder();
        bucket.address = Some(address.into());
        let options = "-dir=. -ip=127.0.0.1 -filer -master.peers=none -volume.minFreeSpace=0";
        bucket.volumes = Some(bucket.weed("server", options));
        bucket.start().await;
        Some(bucket)
    }

    fn weed(&self, role: &str, options: &str) -> Server {
        let mut command = Server::command();
        // It names sockets in /tmp after its ports, which are the same in every test.
        command.args(["unshare", "--mount", "sh", "-c", r#"mount -t tmpfs tmp /tmp && exec "$@""#]);
        command.args(["-", "weed", "-logtostderr", role]).args(options.split(' '));
        command.envs(CREDENTIALS).current_dir(&*self.home);
        Server::start(&mut command, &self.home.join(format!("{role}.log")), Signal::KILL)
    }

    fn endpoint(&self) -> Option<String> {
        Some(format!("http://{}:{PORT}", self.address.as_ref()?))
    }

    /// Points a gateway at it.
    pub fn offer(&self, gateway: Builder) -> Builder {
        let gateway = CREDENTIALS.iter().fold(gateway, |it, (name, value)| it.env(name, value));
        match self.endpoint() {
            Some(endpoint) => gateway
                .flags(&["--storage", "s3://simmer/under/here"])
                .env("AWS_ENDPOINT", &endpoint)
                .env("AWS_REGION", "us-east-1"),
            None => gateway.flags(&["--storage", &format!("file://{}", self.home.display())]),
        }
    }

    /// Where a folder keeps its objects.
    pub fn path(&self) -> &Path {
        &self.home
    }

    /// Gives what curl prints for a signed request.
    fn request(&self, path: &str, options: &[&str]) -> String {
        let mut curl = Command::new("curl");
        curl.args(["-qs", "--noproxy", "*", "-m", "10", "--aws-sigv4", "aws:amz:us-east-1:s3"]);
        curl.arg("--user").arg(CREDENTIALS.map(|(_, value)| value).join(":"));
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]).args(options);
        run(curl.arg(self.endpoint().expect("a server") + path)).stdout
    }

    pub fn get(&self, path: &str) -> String {
        self.request(path, &[])
    }

    /// Gives the status.
    fn put(&self, path: &str, body: &str) -> String {
        self.request(path, &["-o", "/dev/null", "-w", "%{http_code}", "-X", "PUT", "-d", body])
    }

    pub async fn start(&mut self) {
        let address = self.address.as_ref().expect("a server");
        let front = self.weed("s3", &format!("-ip.bind={address} -port={PORT} -port.iceberg=0"));
        eventually("the bucket to take an object", async || {
            self.volumes.iter().chain([&front]).for_each(Server::assert_alive);
            let address = (address.as_str(), PORT);
            tokio::net::TcpStream::connect(address).await.map_err(|_| front.last_lines())?;
            let statuses = [self.put("/simmer", ""), self.put("/simmer/probe", "probe")];
            if statuses[1] == "200" { Ok(()) } else { Err(format!("{statuses:?}")) }
        })
        .await;
        self.front = Some(front);
    }

    /// Connections are refused until the next start.
    pub fn stop(&mut self) {
        self.front = None;
    }

    /// While it is stalled, requests are accepted and wait.
    pub fn set_stalled(&self, stalled: bool) {
        let signal = if stalled { Signal::STOP } else { Signal::CONT };
        host::signal(self.front.as_ref().expect("a running server").pid(), signal);
    }
}
