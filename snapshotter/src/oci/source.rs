//! Where an image comes from.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::manifest::Digest;
use crate::Invalid;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    /// `[registry/]name[:tag][@digest]`. `reference` is the digest if there is one.
    Registry { registry: String, name: String, reference: String },
    /// `oci:/path[:tag]`: an OCI layout, as a folder or a tar archive.
    Layout { path: PathBuf, tag: Option<String> },
    /// `docker-archive:/path[:name:tag]`: what `docker save` writes.
    DockerArchive { path: PathBuf, tag: Option<String> },
}

impl Source {
    pub fn names_host_path(&self) -> bool {
        self.registry().is_none()
    }

    /// The host and any port, with Docker Hub as `docker.io`.
    pub fn registry(&self) -> Option<&str> {
        match self {
            Self::Registry { registry, .. } => Some(registry),
            _ => None,
        }
    }
}

/// One spelling for a registry that may be given as a URL, or by another of Docker Hub's names.
pub fn canonical(registry: &str) -> String {
    let rest = registry.split_once("://").map_or(registry, |(_, rest)| rest);
    match rest.split('/').next().unwrap_or(rest).to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => DOCKER_HUB.into(),
        host => host.into(),
    }
}

impl FromStr for Source {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let local = |rest: &str| match rest.split_once(':') {
            Some((path, tag)) => (PathBuf::from(path), Some(tag.to_owned())),
            None => (PathBuf::from(rest), None),
        };
        let source = match text.split_once(':') {
            Some(("oci" | "oci-archive" | "docker-archive", rest)) if !rest.starts_with('/') => {
                Err("its path must be absolute".into())
            }
            Some(("oci" | "oci-archive", rest)) => {
                let (path, tag) = local(rest);
                Ok(Self::Layout { path, tag })
            }
            Some(("docker-archive", rest)) => {
                let (path, tag) = local(rest);
                Ok(Self::DockerArchive { path, tag })
            }
            _ => remote(text.strip_prefix("docker://").unwrap_or(text)),
        };
        let text = &text[..text.floor_char_boundary(300)];
        source.map_err(|cause| Invalid(format!("{text:?} does not name an image: {cause}")))
    }
}

fn remote(text: &str) -> Result<Source, String> {
    if text.contains("://") {
        return Err("leave out the scheme".into());
    }
    let (text, digest) = match text.split_once('@') {
        Some((text, digest)) => (text, Some(Digest::try_from(digest.to_owned())?.to_string())),
        None => (text, None),
    };
    let (registry, rest) = match text.split_once('/') {
        Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
        _ => (DOCKER_HUB, text),
    };
    let (name, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
    let is_made_of = |text: &str, marks: &str| {
        text.len() <= 255 && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    if !is_made_of(registry, ".-:[]")
        || reqwest::Url::parse(&format!("https://{registry}")).is_err()
    {
        return Err("the registry must be a host, and perhaps a port".into());
    }
    let is_part = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.ends_with(char::is_alphanumeric)
    };
    if !is_made_of(name, "._-/")
        || name.contains(char::is_uppercase)
        || !name.split('/').all(is_part)
    {
        return Err("the name must be a-z and 0-9, joined by '.', '_', '-' or '/'".into());
    }
    if !is_made_of(tag, "._-") || !(1..=128).contains(&tag.len()) || tag.starts_with(['.', '-']) {
        return Err("the tag must be 1 to 128 letters, digits, '.', '_' and '-'".into());
    }
    let registry = canonical(registry);
    let library = if registry == DOCKER_HUB && !name.contains('/') { "library/" } else { "" };
    let (name, reference) = (format!("{library}{name}"), digest.unwrap_or_else(|| tag.into()));
    Ok(Source::Registry { registry, name, reference })
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (scheme, path, tag) = match self {
            Self::Registry { registry, name, reference } => {
                let mark = if reference.contains(':') { '@' } else { ':' };
                return write!(f, "{registry}/{name}{mark}{reference}");
            }
            Self::Layout { path, tag } => ("oci", path, tag),
            Self::DockerArchive { path, tag } => ("docker-archive", path, tag),
        };
        write!(f, "{scheme}:{}", path.display())?;
        tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_get_docker_s_defaults() {
        let digest = Digest::of(b"");
        for (text, full) in [
            ("alpine", "docker.io/library/alpine:latest"),
            ("index.docker.io/python:3.11", "docker.io/library/python:3.11"),
            ("team/app:v1", "docker.io/team/app:v1"),
            ("localhost/app", "localhost/app:latest"),
            ("[::1]:5000/a/b:C", "[::1]:5000/a/b:C"),
            (&format!("r.test/app:v1@{digest}"), &format!("r.test/app@{digest}")),
            ("oci:/srv/images:v1", "oci:/srv/images:v1"),
            ("docker-archive:/a.tar:app:v1", "docker-archive:/a.tar:app:v1"),
        ] {
            let source: Source = text.parse().unwrap();
            assert_eq!(source.to_string(), full);
            assert_eq!(source.names_host_path(), text.contains(":/"));
        }
        for text in ["", "Alpine", "a:", "a/../b", "a:b?c", "a@sha256:1", "oci:a/b", "r.test:x/a"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }
}
