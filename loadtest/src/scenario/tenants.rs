//! Many tenants: a few get most of the requests, and each falls silent now and then.

use std::time::{Duration, Instant};

use rand::Rng;
use rand::distr::weighted::WeightedIndex;
use reqwest::Method;
use serde_json::json;

use super::target::Target;
use crate::client;
use crate::driver::Control;
use crate::outcome::{Failure, Outcome};
use crate::program::Program;

/// With a steep skew, nearly every draw can land on a tenant that is silent.
const MOST_DRAWS: usize = 64;

pub struct Tenants {
    keys: Vec<String>,
    popularity: Popularity,
    start: Instant,
}

impl Tenants {
    pub async fn create(target: &Target, control: &Control) -> anyhow::Result<Self> {
        let options = &target.options;
        let popularity = Popularity::new(options.tenants, options.skew, options.idle_gap)?;
        let keys = super::make_many(options.tenants, control, |rank| create(target, rank)).await?;
        Ok(Self { keys, popularity, start: Instant::now() })
    }

    pub async fn request(&self, target: &Target, serial: u64) -> Outcome {
        let key = &self.keys[self.popularity.pick(self.start.elapsed(), &mut rand::rng())];
        let program = target.program(serial).expecting_marker(key);
        Ok(target.client.exec(&["tenants", key, "exec"], &program, None).await?.into())
    }
}

/// Creates a tenant whose sandbox is marked with its key.
async fn create(target: &Target, rank: u32) -> Result<String, Failure> {
    let key = format!("{}-{rank}", target.run_id());
    target.own("tenants", &key);
    let template = target.options.template.as_deref();
    let mut settings = json!({ "idle_pause_seconds": target.options.idle_pause.as_secs_f64() });
    if let Some(template) = template {
        settings["template"] = template.into();
    }
    client::call(target.client.request(Method::PUT, &["tenants", &key]).json(&settings)).await?;
    target.client.exec(&["tenants", &key, "exec"], &Program::write_marker(&key), template).await?;
    Ok(key)
}

struct Popularity {
    zipf: WeightedIndex<f64>,
    count: usize,
    gap: Duration,
}

impl Popularity {
    fn new(count: u32, skew: f64, gap: Duration) -> anyhow::Result<Self> {
        let zipf = WeightedIndex::new((1..=count).map(|rank| f64::from(rank).powf(-skew)))?;
        Ok(Self { zipf, count: count as usize, gap })
    }

    /// Draws a tenant that is not in a gap, unless all are: the arrival rate comes first.
    fn pick(&self, now: Duration, rng: &mut impl Rng) -> usize {
        let draws = rng.sample_iter(&self.zipf).take(MOST_DRAWS);
        draws.chain(0..self.count).find(|&rank| !self.is_silent(rank, now)).unwrap_or(0)
    }

    fn is_silent(&self, rank: usize, now: Duration) -> bool {
        // Steps of the golden ratio spread the gaps evenly, so that tenants do not wake together.
        let phase = rank as f64 * 0.618_033_988_75;
        !self.gap.is_zero() && (now.div_duration_f64(self.gap) / 2.0 + phase).fract() >= 0.5
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    fn hits(skew: f64, gap_s: u64, now_s: u64) -> [f64; 10] {
        let popularity = Popularity::new(10, skew, Duration::from_secs(gap_s)).unwrap();
        let mut rng = rand::rngs::StdRng::seed_from_u64(1);
        let mut hits = [0.0; 10];
        (0..30_000)
            .for_each(|_| hits[popularity.pick(Duration::from_secs(now_s), &mut rng)] += 1.0);
        hits
    }

    #[test]
    fn popularity_falls_with_rank() {
        let (skewed, equal) = (hits(1.0, 0, 0), hits(0.0, 0, 0));
        assert!((skewed[0] / skewed[4] - 5.0).abs() < 0.5, "{skewed:?}");
        assert!((equal[0] / equal[9] - 1.0).abs() < 0.1, "{equal:?}");
    }

    #[test]
    fn even_the_most_popular_tenant_falls_silent_and_returns() {
        let busy = [1, 3, 5].map(|now| hits(10.0, 2, now)[0] > 0.0);
        assert_eq!(busy, [true, false, true]);
    }
}
