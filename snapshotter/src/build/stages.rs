//! Building a plan's stages, each when something first needs it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::plan::{Plan, Task};
use crate::{Settings, Stack, Template, dockerfile, expand};
use anyhow::anyhow;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::base::{self, Base, StageImage};
use super::job::{Failure, Job, OrFail};
use super::steps::StageBuilder;

pub struct Stages<'a> {
    job: &'a Job,
    plan: &'a Plan,
    parents: HashMap<String, Arc<Template>>,
    images: HashMap<String, StageImage>,
    /// `None` while it is being built.
    stages: HashMap<usize, Option<StageImage>>,
}

impl<'a> Stages<'a> {
    /// `parents` has each template that the plan starts from, by name.
    pub fn new(job: &'a Job, plan: &'a Plan, parents: HashMap<String, Arc<Template>>) -> Self {
        Self { job, plan, parents, images: HashMap::new(), stages: HashMap::new() }
    }

    pub async fn build_target(mut self) -> Result<(Stack, Settings), Failure> {
        let StageImage { stack, mut settings, inherited, .. } =
            self.stage(self.plan.target).await?;
        let own = &self.job.template.recipe.settings;
        if own.start_cmd.is_none() && inherited.names_a_process {
            (settings.start_cmd, settings.ready_cmd) =
                (inherited.start_cmd(), own.ready_cmd.clone());
        }
        settings.check().or_fail("build_failed")?;
        Ok((stack, settings))
    }

    async fn image(&mut self, from: &str) -> Result<StageImage, Failure> {
        if let Some(known) = self.images.get(from) {
            return Ok(known.clone());
        }
        let mut found = match Base::parse(from).or_fail("image_pull_failed")? {
            Base::Nothing => StageImage::default(),
            Base::Image(source) => base::pull_image(self.job, &source).await?,
            Base::Template(name) => {
                let parent = self
                    .parents
                    .get(name)
                    .ok_or_else(|| anyhow!("give {from:?} a FROM line of its own"));
                base::image_of_template(self.job, parent.or_fail("image_pull_failed")?.clone())
                    .await?
            }
        };
        if !self.plan.is_dockerfile {
            found.inherited = Default::default();
        }
        self.job.keep_layers(&found.stack);
        self.images.insert(from.into(), found.clone());
        Ok(found)
    }

    fn stage(&mut self, index: usize) -> BoxFuture<'_, Result<StageImage, Failure>> {
        async move {
            match self.stages.get(&index) {
                Some(Some(built)) => return Ok(built.clone()),
                Some(None) => {
                    return Err(anyhow!("stage {index} copies from itself"))
                        .or_fail("build_failed");
                }
                None => self.stages.insert(index, None),
            };
            let built = self.build(index).await?;
            self.stages.insert(index, Some(built.clone()));
            Ok(built)
        }
        .boxed()
    }

    async fn build(&mut self, index: usize) -> Result<StageImage, Failure> {
        let (job, plan) = (self.job, self.plan);
        let stage = &plan.stages[index];
        let mut draft = match plan.find(&stage.from, index) {
            Some(earlier) => StageBuilder::after(job, plan, self.stage(earlier).await?),
            None => StageBuilder::new(job, plan, self.image(&stage.from).await?).await?,
        };
        let triggers = draft.take_triggers();
        let triggers = triggers.iter().filter_map(|text| dockerfile::trigger(text).transpose());
        let triggers: Vec<_> = triggers.collect::<Result<_, _>>().or_fail("step_failed")?;
        let name = stage.name.clone().unwrap_or_else(|| index.to_string());
        let prefix = if plan.stages.len() > 1 { format!("stage {name}, ") } else { String::new() };
        let count = triggers.len() + stage.tasks.len();
        for (number, task) in triggers.iter().chain(&stage.tasks).enumerate() {
            let title = format!("{prefix}step {} of {count}: {}", number + 1, task.title);
            let taken = async {
                let sources = self.sources(task, &mut draft).await?;
                job.build.log.say(&title);
                draft.take(number, &task.op, &sources).await
            };
            taken.await.map_err(|failure| Failure {
                detail: format!("{title}: {}", failure.detail),
                ..failure
            })?;
        }
        draft.finish().await
    }

    /// The layers of each stage and image that the task reads from, by the name that it gives.
    async fn sources(
        &mut self,
        task: &Task,
        draft: &mut StageBuilder<'_>,
    ) -> Result<HashMap<String, Stack>, Failure> {
        let (mut sources, count) = (HashMap::new(), self.plan.stages.len());
        for given in task.op.sources() {
            let known = self.plan.globals.clone().into_iter().chain(draft.variables()).collect();
            let name = expand(given, &known).or_fail("step_failed")?;
            let numbered = name.parse().ok().filter(|index| *index < count);
            let source = match numbered.or_else(|| self.plan.find(&name, count)) {
                Some(index) => {
                    if !self.stages.contains_key(&index) {
                        draft.close_sandbox();
                    }
                    self.stage(index).await?
                }
                None => self.image(&name).await?,
            };
            sources.insert(given.clone(), source.stack);
        }
        Ok(sources)
    }
}
