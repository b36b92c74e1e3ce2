//! Sizes, rates and shares, as people type them. `GB` is 10⁹ bytes and `GiB` is 2³⁰.

use bytesize::ByteSize;

const MAX_SIZE: ByteSize = ByteSize::pb(1);

/// Bytes, from `4.2GB`, `4.2 gb`, `4.2G` or `512MiB`. A bare number is usually a mistake.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let unit = text.find(|letter: char| letter.is_ascii_alphabetic());
    // The crate's own arithmetic truncates, and makes 4.1GB a byte short.
    let size = unit.and_then(|start| {
        let number: f64 = text[..start].trim().parse().ok()?;
        let unit: ByteSize = format!("1{}", text[start..].trim_end()).parse().ok()?;
        Some(crate::to_bytes(number * unit.as_u64() as f64))
    });
    size.filter(|size| (1..=MAX_SIZE.as_u64()).contains(size))
        .ok_or("it must be a size with its unit, up to 1PB, such as 4.2GB or 512MiB")
}

/// Bytes a second, from `400GB/s`, `400 gb / sec`, `400GBps` or `4.8TB`. `Gbps` means bits.
pub fn rate(text: &str) -> Result<u64, &'static str> {
    let text = text.trim();
    let is_second = |unit: &str| ["s", "sec", "second"].contains(&&*unit.trim().to_lowercase());
    let amount = match text.split_once('/') {
        Some((amount, unit)) if is_second(unit) => amount,
        None if text.ends_with("Bps") => &text[..text.len() - "ps".len()],
        _ => text,
    };
    size(amount).or(Err(
        "it must be bytes a second, with the unit, such as 400GB/s or 4.8TB/s",
    ))
}

/// A fraction, from `0.9` or `90%`. A bare 90 is refused: it is a percentage that lacks its sign.
pub fn share(text: &str) -> Option<f64> {
    let (number, divisor, max) = match text.trim().strip_suffix('%') {
        Some(number) => (number, 100.0, f64::MAX),
        None => (text, 1.0, 2.0),
    };
    let number: f64 = number.trim().parse().ok()?;
    (0.0..=max).contains(&number).then_some(number / divisor)
}

/// A size for people to read.
pub fn show(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ 1e9.. => format!("{:.2} GB", bytes / 1e9),
        bytes => format!("{:.0} MB", bytes / 1e6),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_their_unit() {
        for text in ["4.2GB", "4.2 gb", " 4.2G ", "4200 MB", "0.0042TB"] {
            assert_eq!(size(text), Ok(4_200_000_000), "{text}");
        }
        assert_eq!(size("8 gib"), Ok(8 << 30));
        for text in [
            "4.2", "4,2GB", "-1GB", "0GB", "GB", "infGB", "9EB", "4GB/s", "",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rates_are_of_bytes() {
        for text in ["400GB/s", "400 GB/s", "400 gb / Sec", "400GBps", "0.4TB"] {
            assert_eq!(rate(text), Ok(400_000_000_000), "{text}");
        }
        for text in ["400", "400/s", "400Gbps", "400Gbit/s", "400GB/min"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_share_is_a_fraction_or_has_its_sign() {
        assert_eq!(["0.9", ".9", "90%", " 90 % "].map(share), [Some(0.9); 4]);
        let wrong = ["90", "-0.1", "NaN", "inf%", "0,9", ""];
        assert_eq!(wrong.map(share), [None; 6]);
    }
}
