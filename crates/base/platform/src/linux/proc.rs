//! The files of `/proc` that hold a `name: value` on each line.

pub fn field(path: &str, name: &str) -> Option<String> {
    std::fs::read_to_string(path)
        .ok()?
        .lines()
        .find_map(|line| {
            let (key, value) = line.split_once(':')?;
            (key.trim() == name).then(|| value.trim().into())
        })
}

pub fn bytes(path: &str, name: &str) -> Option<u64> {
    let kib: u64 = field(path, name)?.strip_suffix(" kB")?.parse().ok()?;
    Some(kib << 10)
}
