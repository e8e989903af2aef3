//! Sandboxes that share the host's kernel. The agent's `boot` builds them.

mod bare;
mod container;
mod one_call;
pub mod rootless;

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;

use self::container::{Container, Start};
use self::one_call::{Residents, Slots};
use crate::backend::with_service;
use crate::host::OnHost;
use crate::mounted::{self, Mounted};
use crate::{Backend, Host, Image, Lifetime, Machine, Prepared, Spawn, Started, blocking};

pub struct Namespace {
    host: Arc<Host>,
    residents: Residents,
}

impl Namespace {
    pub fn new(host: Arc<Host>) -> Self {
        Self { residents: Residents::new(host.clone()), host }
    }
}

impl OnHost for Namespace {
    fn host(&self) -> &Arc<Host> {
        &self.host
    }
}

#[async_trait]
impl Backend for Namespace {
    fn name(&self) -> &'static str {
        "namespace"
    }

    fn saves_memory(&self) -> bool {
        false
    }

    fn shares_host_files(&self) -> bool {
        true
    }

    fn has_one_call_sandboxes(&self) -> bool {
        true
    }

    fn resizes_at_once(&self) -> bool {
        true
    }

    async fn prepare(self: Arc<Self>, image: &Image) -> Result<Arc<dyn Prepared>> {
        let (host, disk_mib) = (self.host.clone(), image.resources.disk_mib);
        blocking(move || host.blank(disk_mib).map(drop)).await?;
        let (host, image) = (self.host.clone(), Arc::new(image.clone()));
        Ok(Arc::new(Template { slots: Slots::new(&self.residents, image.clone()), host, image }))
    }

    async fn start_blank(&self, id: &str, image: &Image) -> Result<Arc<dyn Machine>> {
        let how = Start::New { background: false };
        Ok(self.host.start_new(id, Container::start(&self.host, id, image, how)).await?)
    }

    async fn restore(&self, id: &str, image: &Image) -> Result<Started> {
        let container = Container::start(&self.host, id, image, Start::Again).await?;
        Ok(Started::from_files(container, image).await)
    }

    async fn adopt(&self, id: &str) -> Result<Option<Arc<dyn Machine>>> {
        Ok(Mounted::adopt(&self.host, id).map(|mounted| Arc::new(Container(mounted)) as _))
    }

    async fn tend(&self) {
        mounted::tend(&self.host).await;
    }

    async fn shut_down(&self) {
        self.residents.shut_down().await;
    }
}

async fn start_lasting(
    host: &Arc<Host>,
    id: &str,
    image: &Image,
    background: bool,
) -> Result<Arc<dyn Machine>> {
    let start = async {
        let container = Container::start(host, id, image, Start::New { background }).await?;
        with_service(container, image).await
    };
    host.start_new(id, start).await
}

struct Template {
    host: Arc<Host>,
    image: Arc<Image>,
    slots: Arc<Slots>,
}

#[async_trait]
impl Prepared for Template {
    async fn spawn(&self, id: &str, how: Spawn) -> Result<Arc<dyn Machine>> {
        if how.lifetime == Lifetime::OneCall {
            if how.javascript {
                self.slots.try_node_snapshot();
            }
            return with_service(self.slots.spawn(id, how).await?, &self.image).await;
        }
        if how.python {
            self.slots.try_zygote();
        }
        start_lasting(&self.host, id, &self.image, how.background).await
    }

    fn zygote_obstacle(&self) -> Option<String> {
        self.slots.zygote_obstacle()
    }
}
