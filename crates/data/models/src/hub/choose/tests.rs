use super::*;

/// The tag, then the paths of the shards and of any projector.
fn pick(paths: &str, tag: Option<&str>) -> Result<String, Error> {
    let file = |path: &str| RemoteFile::new(path.to_owned(), None).unwrap();
    let files: Vec<_> = paths.split_whitespace().map(file).collect();
    let choice = choose("o/m", &files, tag)?;
    let paths = choice.shards.into_iter().chain(choice.projector);
    Ok(paths.fold(choice.tag, |text, file| format!("{text} {}", file.path)))
}

#[test]
fn a_tag_picks_the_plain_file() {
    let paths = "m-BF16.gguf mmproj-F16.gguf m-F16.gguf m-UD-Q4_K_M.gguf m-Q4_K_M-imat.gguf
        m-Q4_K_M.gguf mtp-m-Q4_K_M.gguf old/m-Q4_K_M.gguf m-UD-Q2_K_XL.gguf sub/m.q8_0.gguf
        m.q8_0-00001-of-00002.gguf m.q8_0-00002-of-00002.gguf Q6_K/model.gguf imatrix.gguf";
    for (tag, expected) in [
        ("F16", "m-F16.gguf"),
        ("BF16", "m-BF16.gguf"),
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("Q8_0", "sub/m.q8_0.gguf"),
        ("Q6_K", "Q6_K/model.gguf"),
    ] {
        let expected = format!("{tag} {expected} mmproj-F16.gguf");
        assert_eq!(pick(paths, Some(tag)).unwrap(), expected);
    }
    let error = pick(paths, Some("Q4_K")).unwrap_err();
    assert!(matches!(error, Error::NoSuchTag { choices, .. } if choices.len() == 11));
}

#[test]
fn a_tie_lists_the_choices_and_a_file_name_breaks_it() {
    let paths = "a-Q4_0.gguf big-a-Q4_0.gguf a-Q8_0.gguf";
    let message = pick(paths, Some("Q4_0")).unwrap_err().to_string();
    assert!(
        message.contains(": a-Q4_0.gguf, big-a-Q4_0.gguf;"),
        "{message}"
    );
    assert_eq!(pick(paths, Some("A-Q4_0")).unwrap(), "A-Q4_0 a-Q4_0.gguf");
}

#[test]
fn without_a_tag_a_repository_gives_the_best_that_it_has() {
    for (paths, expected) in [
        ("m-Q8_0.gguf m-Q4_K_M.gguf", "Q4_K_M m-Q4_K_M.gguf"),
        ("m-F16.gguf m-Q8_0.gguf", "Q8_0 m-Q8_0.gguf"),
        ("mtp-m-Q4_0.gguf m-Q8_0.gguf", "Q8_0 m-Q8_0.gguf"),
        ("README.md tiny.gguf", "TINY tiny.gguf"),
    ] {
        assert_eq!(pick(paths, None).unwrap(), expected);
    }
    let error = pick("a.gguf b.gguf", None).unwrap_err();
    assert!(matches!(error, Error::NoSuchTag { .. }));
}

#[test]
fn the_projector_is_the_one_for_this_model() {
    let paths = "m-2b-Q8_0.gguf m-7b-Q8_0.gguf mmproj-m-2b-f32.gguf mmproj-m-2b-f16.gguf
        mmproj-m-7b-Q8_0.gguf mmproj-m-7b-bf16.gguf old/m-Q4_0.gguf old/mmproj.gguf";
    for (tag, expected) in [
        ("M-2B-Q8_0", " mmproj-m-2b-f16.gguf"),
        ("M-7B-Q8_0", " mmproj-m-7b-bf16.gguf"),
        ("Q4_0", " old/mmproj.gguf"),
    ] {
        let picked = pick(paths, Some(tag)).unwrap();
        assert!(picked.ends_with(expected), "{picked}");
    }
}
