//! Picks the projector that goes with a model.

use std::cmp::Reverse;

use super::{Candidate, RemoteFile, SEPARATORS};

/// The word in every projector's name. A projector shares its tags with its model.
pub(super) const MARK: &str = "MMPROJ";
/// The precisions, best first. A projector is small, and quantising harms it more than a model.
const PRECISIONS: [&str; 4] = ["F16", "BF16", "Q8_0", "F32"];

/// The projector nearest to `model` by folder and name, as a repository may hold several models.
pub(super) fn best<'a>(model: &Candidate, projectors: &[Candidate<'a>]) -> Option<&'a RemoteFile> {
    let rank = |projector: &&Candidate| {
        let precision = PRECISIONS
            .iter()
            .position(|tag| projector.match_tag(tag).is_some());
        let shared = words(projector).filter(|&word| words(model).any(|other| other == word));
        (
            projector.folder != model.folder,
            !model.folder.starts_with(projector.folder),
            Reverse(shared.count()),
            precision.unwrap_or(PRECISIONS.len()),
        )
    };
    Some(projectors.iter().min_by_key(rank)?.file)
}

/// The words of a name, without its precision.
fn words<'c>(candidate: &'c Candidate) -> impl Iterator<Item = &'c str> {
    let mut tags = PRECISIONS.iter();
    let name = tags.find_map(|tag| candidate.stem.strip_suffix(tag));
    name.unwrap_or(&candidate.stem)
        .split(SEPARATORS)
        .filter(|word| !word.is_empty())
}
