//! GGUFs that are split into several files.

use std::fs;

use crate::{TestEnv, assert_fails, gguf_with};

/// A shard as `llama-gguf-split` makes it: only the first has the model's metadata.
pub fn shard(number: u16, count: u16) -> Vec<u8> {
    let mut keys = vec![
        ("split.no", (number - 1).into()),
        ("split.count", count.into()),
        ("split.tensors.count", i32::from(count).into()),
    ];
    keys.extend((number == 1).then(|| ("general.architecture", "llama".into())));
    gguf_with(keys, 100 * usize::from(number))
}

pub fn name(number: u16) -> String {
    format!("m-Q4_K_M-0000{number}-of-00003.gguf")
}

#[test]
fn all_shards_are_pulled_and_sized_and_a_missing_one_is_named() {
    for folder in ["", "Q4_K_M/"] {
        let env = TestEnv::new();
        let upload = |number| {
            env.hub
                .put(&format!("{folder}{}", name(number)), shard(number, 3))
        };
        upload(2);
        upload(3);
        assert_fails(env.pull("Org/Model"), &format!("lacks {folder}{}", name(1)));
        assert_eq!(env.hub.downloads(".gguf"), 0);

        upload(1);
        let model = env.pull("Org/Model").unwrap();
        let stored: Vec<_> = model.files().map(|path| fs::read(path).unwrap()).collect();
        assert_eq!(stored, [1, 2, 3].map(|number| shard(number, 3)));
        assert_eq!(model.bytes, stored.concat().len() as u64);
        assert_eq!(model.header().unwrap().parameters(), 600);

        fs::remove_file(&model.shards[1]).unwrap();
        assert_fails(
            env.store.find("Org/Model"),
            model.shards[1].to_str().unwrap(),
        );
        assert_eq!(env.pull("Org/Model").unwrap(), model);
        assert_eq!(env.hub.downloads(".gguf"), 4);
    }
}

#[test]
fn any_local_shard_stands_for_all() {
    let env = TestEnv::new();
    let paths = [1, 2, 3].map(|number| env.file(&name(number), &shard(number, 3)));
    let model = env.pull(&paths[1]).unwrap();
    assert_eq!(model.name, "m-Q4_K_M");
    let stored = Vec::from_iter(model.files().map(|path| fs::read(path).unwrap()));
    assert_eq!(stored, [1, 2, 3].map(|number| shard(number, 3)));
    assert_eq!(env.store.list(), [model]);

    fs::write(&paths[2], shard(2, 3)).unwrap();
    assert_fails(env.store.find(&paths[0]), "is shard 2 of 3, not 3 of 3");
    fs::remove_file(&paths[2]).unwrap();
    assert_fails(
        env.store.find(&paths[0]),
        &format!("{} is missing", paths[2]),
    );
    assert!(env.store.find("m-Q4_K_M").unwrap().is_some());
}

#[test]
fn shards_that_cannot_be_served_are_refused() {
    let env = TestEnv::new();
    for (name, count, expected) in [
        ("renamed.gguf", 3, "is one of 3 shards"),
        ("m-00001-of-00065.gguf", 65, "over the limit of 64"),
    ] {
        assert_fails(env.pull(&env.file(name, &shard(1, count))), expected);
    }
    env.hub.put("m-Q4_K_M.gguf", shard(1, 3));
    assert_fails(
        env.pull("Org/Model"),
        "Org/Model/m-Q4_K_M.gguf is shard 1 of 3",
    );
}
