//! What the sentence-transformers library does around a network, from the files that it saves.
//!
//! A step that the engine cannot take is refused, as its vectors would be wrong without a sign.

use serde::Deserialize;
use serde_json::Value as Json;

use super::config_files::{MODULES, POOLING, PROMPTS, SENTENCE_CONFIG};
use super::{ConfigFiles, Error};
use crate::task::pooling;

/// The modes of pooling that the engine has, by their names in the library's two formats.
const MODES: [([&str; 2], u32); 3] = [
    (["mean", "mean_tokens"], pooling::MEAN),
    (["cls", "cls_token"], pooling::FIRST),
    (["lasttoken", "lasttoken"], pooling::LAST),
];

/// How a text is prepared for the tokenizer.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Input {
    /// The most tokens that the model was trained to take, which may be fewer than it has positions.
    pub(super) max_seq_length: Option<u32>,
    pub(super) do_lower_case: bool,
}

#[derive(Deserialize)]
struct Module {
    r#type: String,
    #[serde(default)]
    path: String,
}

impl Input {
    pub(super) fn read(configs: &ConfigFiles) -> Result<Self, Error> {
        Ok(configs.optional(SENTENCE_CONFIG)?.unwrap_or_default())
    }
}

/// How the tokens' vectors become one, if the repository says so.
pub(super) fn pooling(configs: &ConfigFiles) -> Result<Option<u32>, Error> {
    let modules: Vec<Module> = configs.optional(MODULES)?.unwrap_or_default();
    let pools = modules.iter().any(|module| module.class() == "Pooling");
    let Some(settings) = configs.optional::<Json>(POOLING)? else {
        return match pools {
            true => Err(Error::MissingFile(POOLING.into())),
            false => Ok(None),
        };
    };
    check_steps(configs)?;
    let switches = settings.as_object().into_iter().flatten();
    let switched_on = switches
        .filter(|(_, value)| **value == true)
        .filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    let named = &settings["pooling_mode"];
    let named = named
        .as_array()
        .map_or(std::slice::from_ref(named), Vec::as_slice);
    let modes = Vec::from_iter(switched_on.chain(named.iter().filter_map(Json::as_str)));
    let is_only =
        |names: &[&str; 2]| !modes.is_empty() && modes.iter().all(|it| names.contains(it));
    match MODES.iter().find(|(names, _)| is_only(names)) {
        Some(&(_, mode)) => Ok(Some(mode)),
        None => Err(Error::Unsupported(format!("pooling by {modes:?}"))),
    }
}

/// Fails if the library would do more than run the network, pool and normalise.
pub(super) fn check_steps(configs: &ConfigFiles) -> Result<(), Error> {
    let modules: Vec<Module> = configs.optional(MODULES)?.unwrap_or_default();
    if let Some(module) = modules.iter().find(|module| !module.is_supported()) {
        let (class, path) = (module.class(), &module.path);
        let what = format!("the sentence-transformers module {class:?} in {path:?}");
        return Err(Error::Unsupported(what));
    }
    let prompts: Json = configs.optional(PROMPTS)?.unwrap_or_default();
    let default = prompts["default_prompt_name"].as_str();
    match default.and_then(|name| prompts["prompts"][name].as_str()) {
        None | Some("") => Ok(()),
        Some(text) => Err(Error::Unsupported(format!("the default prompt {text:?}"))),
    }
}

impl Module {
    fn class(&self) -> &str {
        self.r#type.rsplit('.').next().unwrap_or_default()
    }

    fn is_supported(&self) -> bool {
        self.r#type.starts_with("sentence_transformers.")
            && matches!(
                (self.class(), self.path.as_str()),
                ("Transformer", "") | ("Pooling", "1_Pooling") | ("Normalize", _)
            )
    }
}
