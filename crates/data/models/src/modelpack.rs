//! The layers of a model's OCI artifact: one in CNCF's ModelPack format, or one of Docker Model Runner's.

use oci::{Artifact, Descriptor, annotation};
use strum::{EnumString, IntoStaticStr};

use crate::gguf::MAX_SHARDS;

pub const MANIFEST: &str = "application/vnd.cncf.model.manifest.v1+json";
pub const CONFIG: &str = "application/vnd.cncf.model.config.v1+json";
pub const FILE_PATH: &str = "org.cncf.model.filepath";
/// The annotation that has a layer's [`Role`], for which ModelPack has no word.
pub const ROLE: &str = "nearmetal.role";
const WEIGHTS: &str = "application/vnd.cncf.model.weight.v1.raw";
const WEIGHTS_CONFIG: &str = "application/vnd.cncf.model.weight.config.v1.raw";
const STATE: &str = "application/vnd.nearmetal.snapshot.v1";
/// The largest template or description.
pub const MAX_TEXT_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    /// A shard of the model.
    Model,
    Projector,
    /// A shard of the draft model.
    Draft,
    Adapter,
    Template,
    /// The JSON that has the rest of a named VM's record.
    Description,
    /// A snapshot's memory and KV cache.
    State,
}

impl Role {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Model | Self::Projector | Self::Draft | Self::Adapter => WEIGHTS,
            Self::Template | Self::Description => WEIGHTS_CONFIG,
            Self::State => STATE,
        }
    }

    pub fn is_gguf(self) -> bool {
        self.media_type() == WEIGHTS
    }

    /// The role of a layer that another tool has made. `None` for what a VM does not need, such as a licence.
    fn of_foreign(layer: &Descriptor) -> Option<Self> {
        let name = file_path(layer).rsplit('/').next()?.to_ascii_lowercase();
        let is_gguf = match layer.media_type().as_ref() {
            "application/vnd.docker.ai.mmproj" => return Some(Self::Projector),
            "application/vnd.docker.ai.chat.template.jinja" => return Some(Self::Template),
            "application/vnd.docker.ai.gguf.v3" | "application/vnd.cncf.model.weight.v1.gguf" => {
                true
            }
            WEIGHTS => name.is_empty() || name.ends_with(".gguf") || name.ends_with(".mmproj"),
            WEIGHTS_CONFIG => return name.ends_with(".jinja").then_some(Self::Template),
            _ => false,
        };
        is_gguf.then_some(match name.contains("mmproj") {
            true => Self::Projector,
            false => Self::Model,
        })
    }
}

/// The layers that have a role. The shards of a model are in order.
#[derive(Clone, Debug)]
pub struct Layers(Vec<(Role, Descriptor)>);

impl Layers {
    /// The error says why the artifact is refused.
    pub fn of(artifact: &Artifact) -> Result<Self, String> {
        let mut all = Vec::new();
        for layer in &artifact.layers {
            let role = match annotation(layer, ROLE) {
                Some(role) => Some(role.parse().map_err(|_| {
                    format!("it has a layer of the kind {role:?}, which is newer than this nearmetal reads; upgrade it")
                })?),
                None => Role::of_foreign(layer),
            };
            all.extend(role.map(|role| (role, layer.clone())));
        }
        all.sort_by(|(_, a), (_, b)| file_path(a).cmp(file_path(b)));
        // Another tool may pack several projectors, and further templates in a folder.
        for role in [Role::Projector, Role::Template] {
            let is_choice =
                |it: &(Role, Descriptor)| it.0 == role && annotation(&it.1, ROLE).is_none();
            let choices = Vec::from_iter(all.extract_if(.., |it| is_choice(it)));
            all.extend(
                choices
                    .into_iter()
                    .min_by_key(|(_, layer)| rank(file_path(layer))),
            );
        }
        let layers = Self(all);
        if layers.one(Role::Model).is_none() {
            let kind = artifact.layers.iter().max_by_key(|it| it.size());
            return Err(format!(
                "it has no GGUF as a raw layer. Its largest part is of the type {}",
                kind.unwrap_or(&artifact.config).media_type()
            ));
        }
        layers
            .iter()
            .try_for_each(|(role, it)| layers.check(role, it))?;
        Ok(layers)
    }

    fn check(&self, role: Role, layer: &Descriptor) -> Result<(), String> {
        let (name, count) = (<&str>::from(role), self.all(role).count() as u64);
        let most = match role {
            Role::Model | Role::Draft => MAX_SHARDS,
            _ => 1,
        };
        if count > most {
            return Err(format!(
                "it has {count} {name} layers, over the limit of {most}"
            ));
        }
        if role.media_type() == WEIGHTS_CONFIG && layer.size() > MAX_TEXT_BYTES {
            return Err(format!("its {name} is over {MAX_TEXT_BYTES} bytes"));
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (Role, &Descriptor)> {
        self.0.iter().map(|(role, layer)| (*role, layer))
    }

    pub fn all(&self, role: Role) -> impl Iterator<Item = &Descriptor> {
        self.iter().filter(move |it| it.0 == role).map(|it| it.1)
    }

    pub fn one(&self, role: Role) -> Option<&Descriptor> {
        self.all(role).next()
    }
}

/// The place of a file among several projectors or templates. The usual one comes first.
fn rank(path: &str) -> (usize, bool) {
    let path = path.to_ascii_lowercase();
    let is_f16 = path.contains("f16") && !path.contains("bf16");
    let is_usual = is_f16 || path.ends_with("chat_template.jinja");
    (path.matches('/').count(), !is_usual)
}

/// The name that the artifact has for a layer. It never becomes a path on this host.
fn file_path(layer: &Descriptor) -> &str {
    annotation(layer, FILE_PATH).unwrap_or_default()
}
