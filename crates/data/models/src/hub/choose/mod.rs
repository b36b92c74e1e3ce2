//! Picks the GGUF that a tag means from a repository's file names.

mod projector;
#[cfg(test)]
mod tests;

use super::reference::DEFAULT_TAG;
use super::{Error, RemoteFile};
use crate::gguf::ShardName;

/// The default tags. A pull without a tag takes the first that the repository has.
const PREFERRED: [&str; 9] = [
    DEFAULT_TAG,
    "Q4_0",
    "MXFP4",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
    "F16",
    "BF16",
    "F32",
];
/// Words before a tag that mark a publisher's variant of it, as in `m-UD-Q4_K_M.gguf`.
const VARIANTS: [&str; 3] = ["UD", "I1", "IMAT"];
/// The first words of small draft models that come with the real one, under the same tags.
const DRAFTS: [&str; 4] = ["MTP-", "EAGLE3-", "DFLASH-", "DSPARK-"];
const SEPARATORS: [char; 3] = ['-', '.', '_'];

/// The files of the chosen model.
#[derive(Debug)]
pub(crate) struct Choice<'a> {
    /// The tag, in upper case.
    pub(crate) tag: String,
    pub(crate) shards: Vec<&'a RemoteFile>,
    pub(crate) projector: Option<&'a RemoteFile>,
}

/// How well a file's name matches a tag, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TagMatch {
    WholeName,
    Plain,
    Variant,
    Folder,
}

/// A GGUF, or one shard that stands for all of a split one.
struct Candidate<'a> {
    file: &'a RemoteFile,
    folder: &'a str,
    /// The file's name in upper case, without folder, shard number and extension.
    stem: String,
    shard: Option<ShardName<'a>>,
}

/// The model for `tag`, which is in upper case.
pub(crate) fn choose<'a>(
    repository: &str,
    files: &'a [RemoteFile],
    tag: Option<&str>,
) -> Result<Choice<'a>, Error> {
    let (projectors, mut models): (Vec<_>, Vec<_>) = files
        .iter()
        .filter_map(Candidate::new)
        .partition(|candidate| candidate.stem.contains(projector::MARK));
    models.sort_by_key(Candidate::shard_set);
    models.dedup_by_key(|model| model.shard_set());

    let tag = tag.unwrap_or_else(|| default_tag(&models));
    let model = best(repository, &models, tag)?;
    Ok(Choice {
        tag: tag.to_owned(),
        shards: model.shards(files).map_err(|path| Error::MissingShard {
            repository: repository.to_owned(),
            path,
        })?,
        projector: projector::best(model, &projectors),
    })
}

fn default_tag<'a>(models: &'a [Candidate]) -> &'a str {
    let present = |tag: &&str| models.iter().any(|model| model.match_tag(tag).is_some());
    match (PREFERRED.into_iter().find(present), models) {
        (Some(tag), _) => tag,
        (None, [only]) => &only.stem,
        (None, _) => DEFAULT_TAG,
    }
}

fn best<'m, 'a>(
    repository: &str,
    models: &'m [Candidate<'a>],
    tag: &str,
) -> Result<&'m Candidate<'a>, Error> {
    let rank = |model: &Candidate| {
        let in_folder = !model.folder.is_empty();
        Some((model.match_tag(tag)?, model.shard.is_some(), in_folder))
    };
    let best_rank = models.iter().filter_map(rank).min();
    let best: Vec<_> = models
        .iter()
        .filter(|model| best_rank.is_some() && rank(model) == best_rank)
        .collect();

    let path = |model: &Candidate| model.file.path.clone();
    let (repository, tag) = (repository.to_owned(), tag.to_owned());
    match best[..] {
        [only] => Ok(only),
        [] if models.is_empty() => Err(Error::NoWeights(repository)),
        [] => Err(Error::NoSuchTag {
            repository,
            tag,
            choices: models.iter().map(path).collect(),
        }),
        _ => Err(Error::Ambiguous {
            repository,
            tag,
            choices: best.into_iter().map(path).collect(),
        }),
    }
}

impl<'a> Candidate<'a> {
    fn new(file: &'a RemoteFile) -> Option<Self> {
        let (folder, name) = file.path.rsplit_once('/').unwrap_or(("", &file.path));
        let stem = ShardName::stem(name)?.to_ascii_uppercase();
        // An importance matrix is a GGUF too.
        (!stem.starts_with("IMATRIX")).then(|| Self {
            file,
            folder,
            stem,
            shard: ShardName::parse(&file.path),
        })
    }

    /// The prefix and count that all shards of one model share.
    fn shard_set(&self) -> (&'a str, u64) {
        let whole = (self.file.path.as_str(), 0);
        self.shard.map_or(whole, |name| (name.prefix, name.count))
    }

    /// All of the candidate's files, or else the path of a missing shard.
    fn shards(&self, files: &'a [RemoteFile]) -> Result<Vec<&'a RemoteFile>, String> {
        let Some(name) = self.shard else {
            return Ok(vec![self.file]);
        };
        ShardName::all(name.prefix, name.count)
            .map(|name| name.to_string())
            .map(|path| files.iter().find(|file| file.path == path).ok_or(path))
            .collect()
    }

    fn match_tag(&self, tag: &str) -> Option<TagMatch> {
        if let Some((folder, stem)) = tag.rsplit_once('/') {
            let is_it = self.folder.eq_ignore_ascii_case(folder) && self.stem == stem;
            return is_it.then_some(TagMatch::WholeName);
        }
        // A draft is not the model, so only its whole name picks it.
        if DRAFTS.iter().any(|word| self.stem.starts_with(word)) {
            return (self.stem == tag).then_some(TagMatch::WholeName);
        }
        let match_at = |(start, _)| {
            let (before, after) = (&self.stem[..start], &self.stem[start + tag.len()..]);
            // `F16` is not `BF16`, and `Q4_K` is not `Q4_K_M`.
            let starts_word = before.is_empty() || before.ends_with(SEPARATORS);
            let ends_word = after.is_empty() || after.starts_with(['-', '.']);
            let word_before = before.rsplit(SEPARATORS).nth(1).unwrap_or("");
            (starts_word && ends_word).then(|| match (before, after) {
                ("", "") => TagMatch::WholeName,
                (_, "") if !VARIANTS.contains(&word_before) => TagMatch::Plain,
                _ => TagMatch::Variant,
            })
        };
        let by_name = self.stem.match_indices(tag).filter_map(match_at).min();
        by_name.or(self
            .folder
            .eq_ignore_ascii_case(tag)
            .then_some(TagMatch::Folder))
    }
}
