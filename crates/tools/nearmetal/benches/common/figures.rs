//! The results, as a Markdown table that grows as the parts end.

pub fn head() {
    println!("| figure | median | range | samples |\n| --- | --: | --: | --: |");
}

/// Prints one figure's row. `label` names the unit. A figure without a sample is left out.
pub fn row(label: &str, decimals: usize, values: impl IntoIterator<Item = f64>) {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let (Some(least), Some(most)) = (values.first(), values.last()) else {
        return;
    };
    let count = values.len();
    let median = values[(count - 1) / 2].midpoint(values[count / 2]);
    println!(
        "| {label} | {median:.decimals$} | {least:.decimals$} to {most:.decimals$} | {count} |"
    );
}

/// The ratios of two sides' samples, round by round, so that slow drift cancels.
pub fn ratios(above: &[f64], below: &[f64]) -> Vec<f64> {
    let pairs = above.iter().zip(below);
    pairs.map(|(above, below)| above / below).collect()
}
