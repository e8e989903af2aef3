//! Kernels: interpreters that keep their state from one cell of code to the next.

mod driver;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use simmer_protocol::services::{Cell, KernelCall, KernelChoice, KernelInfo};
use simmer_protocol::{Context, Failure, Language, Prestart};
use tokio::sync::{mpsc, watch};

use self::driver::{Driver, Task};
use super::Processes;
use super::launch::Launch;
use super::spares::is_read_at_start;
use crate::connection::{Reader, Writer};
use crate::connection::{give, relay};
use crate::failure::Result;
use crate::failure::{exhausted, missing};
use crate::trust;

const MAX_KERNELS: usize = 32;

struct Kernel {
    info: KernelInfo,
    context: Context,
    driver: Rc<Driver>,
}

#[derive(Default)]
pub struct Kernels {
    open: RefCell<Vec<Kernel>>,
    /// Started in the pool, to become the default Python kernel.
    spare: RefCell<Option<(Context, Rc<Driver>)>>,
    /// The last cells to be interrupted. The request for that can overtake its cell.
    unwanted: watch::Sender<VecDeque<u64>>,
}

impl Kernels {
    pub fn is_empty(&self) -> bool {
        self.open.borrow().is_empty()
    }

    pub fn drop_spare(&self, processes: &Processes) {
        if let Some((_, driver)) = self.spare.take() {
            processes.groups.kill(driver.group);
        }
    }

    /// The spare, if a kernel started for `wanted` would be the same.
    fn take_spare(&self, wanted: &Context) -> Option<Rc<Driver>> {
        let fits = |(had, driver): &mut (Context, Rc<Driver>)| {
            let mut changed =
                wanted.env.iter().filter(|(name, new)| had.env.get(*name) != Some(new));
            (&had.user, &had.working_dir) == (&wanted.user, &wanted.working_dir)
                && !changed.any(|(name, _)| is_read_at_start(Language::Python, name))
                && driver.is_alive()
        };
        self.spare.borrow_mut().take_if(fits).map(|(_, driver)| driver)
    }

    fn position(&self, id: &str) -> Result<usize> {
        let found = self.open.borrow().iter().position(|kernel| kernel.info.id == id);
        found.ok_or_else(|| missing(format!("there is no context {id:?}")))
    }
}

impl Processes {
    pub(super) async fn prestart_kernel(self: &Rc<Self>, wanted: &Prestart) -> Result<()> {
        if self.kernels.spare.borrow().is_none() {
            let launch = Launch::kernel(Language::Ipython, &wanted.preload, &wanted.context)?;
            let driver = Driver::spawn(self, launch)?;
            driver.ready().await?;
            self.kernels.spare.replace(Some((wanted.context.clone(), driver)));
        }
        Ok(())
    }

    pub async fn kernel(
        self: &Rc<Self>,
        call: KernelCall,
        reader: &mut Reader,
        writer: &mut Writer,
    ) -> Result<()> {
        let kernels = &self.kernels;
        match call {
            KernelCall::Create { id, language, context } => {
                if let Some(pem) = &context.trust {
                    trust::install(pem);
                }
                let (info, driver) = self.open_kernel(id, language, context)?;
                self.await_kernel(&driver).await?;
                give(writer, &info).await
            }
            KernelCall::List => {
                let all: Vec<_> = kernels.open.borrow().iter().map(|k| k.info.clone()).collect();
                give(writer, &all).await
            }
            KernelCall::Restart(id) => self.restart_kernel(kernels.position(&id)?)?.ready().await,
            KernelCall::Remove(id) => {
                let index = kernels.position(&id)?;
                self.groups.kill(kernels.open.borrow_mut().remove(index).driver.group);
                Ok(())
            }
            KernelCall::Run(cell) => {
                if let Some(pem) = &cell.context.trust {
                    trust::install(pem);
                }
                let driver = self.driver_for(&cell)?;
                self.await_kernel(&driver).await?;
                let (notes, inbox) = mpsc::channel(2);
                driver.submit(Task { cell, notes })?;
                relay(inbox, reader, writer).await
            }
            KernelCall::Interrupt { cell } => {
                kernels.unwanted.send_modify(|cells| {
                    cells.truncate(255);
                    cells.push_front(cell);
                });
                Ok(())
            }
        }
    }

    fn open_kernel(
        self: &Rc<Self>,
        id: String,
        language: Language,
        context: Context,
    ) -> Result<(KernelInfo, Rc<Driver>)> {
        if self.kernels.open.borrow().len() >= MAX_KERNELS {
            return Err(exhausted(format!("the sandbox has {MAX_KERNELS} contexts: remove one")));
        }
        let launch = Launch::kernel(language, &[], &context)?;
        let info = KernelInfo { id, language, working_dir: launch.working_dir.clone() };
        let spare = (language == Language::Python).then(|| self.kernels.take_spare(&context));
        let driver = spare.flatten().map_or_else(|| Driver::spawn(self, launch), Ok)?;
        let kernel = Kernel { info: info.clone(), context, driver: driver.clone() };
        self.kernels.open.borrow_mut().push(kernel);
        Ok((info, driver))
    }

    /// Forgets a kernel that could not start.
    async fn await_kernel(&self, driver: &Rc<Driver>) -> Result<()> {
        let forget = |_: &Failure| {
            self.kernels.open.borrow_mut().retain(|kernel| !Rc::ptr_eq(&kernel.driver, driver))
        };
        driver.ready().await.inspect_err(forget)
    }

    fn restart_kernel(self: &Rc<Self>, index: usize) -> Result<Rc<Driver>> {
        let kernel = &mut self.kernels.open.borrow_mut()[index];
        self.groups.kill(kernel.driver.group);
        let launch = Launch::kernel(kernel.info.language, &[], &kernel.context)?;
        kernel.driver = Driver::spawn(self, launch)?;
        Ok(kernel.driver.clone())
    }

    /// Starts the kernel if it is a default one that is not there yet, or if it has died.
    fn driver_for(self: &Rc<Self>, cell: &Cell) -> Result<Rc<Driver>> {
        let index = match &cell.kernel {
            KernelChoice::Id(id) => self.kernels.position(id)?,
            KernelChoice::Default(language) => match self.kernels.position(language.name()) {
                Ok(index) => index,
                Err(_) => {
                    let (id, context) = (language.name().into(), cell.context.clone());
                    return self.open_kernel(id, *language, context).map(|(_, driver)| driver);
                }
            },
        };
        let driver = self.kernels.open.borrow()[index].driver.clone();
        if driver.is_alive() { Ok(driver) } else { self.restart_kernel(index) }
    }
}
