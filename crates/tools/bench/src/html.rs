//! A report as one page, with no script and nothing to fetch.

use crate::plot;
use crate::report::Report;
use crate::table::Table;

const STYLE: &str = "\
body{font:15px/1.5 system-ui,sans-serif;color:#1c2128;background:#fff;max-width:760px;margin:2rem auto;padding:0 1rem}\
table{border-collapse:collapse;margin:1.2rem 0;font-variant-numeric:tabular-nums}\
th,td{text-align:left;padding:.2rem 1.2rem .2rem 0;border-bottom:1px solid #d8dee4;white-space:pre-wrap}\
th{font-size:12px;color:#57606a}svg{max-width:100%;height:auto}.wide{overflow-x:auto}\
.warning{background:#fff4d6;border-left:4px solid #d4a72c;padding:.4rem .8rem}";

impl Report {
    pub fn html(&self) -> String {
        let c = &self.conditions;
        let name = c.url.as_deref().or(c.model.as_deref()).unwrap_or_default();
        let title = format!("nearmetal bench: {}", escape(name));
        let warn = |text: &String| format!("<p class=\"warning\">Warning: {}</p>\n", escape(text));
        let warnings: String = self.speeds.warnings.iter().map(warn).collect();
        let results: String = self.results().iter().map(table).collect();
        let (subject, samples) = (self.subject(), &self.samples);
        let charts = [
            ("Decode, tok/s", samples.decode.values(|it| it.tok_s)),
            ("Prompt, tok/s", samples.prompt.values(|it| it.tok_s)),
            ("First token, ms", samples.first_token.values(|it| it.ms)),
        ];
        let charts: String = charts
            .iter()
            .filter(|(_, values)| !values.vm.is_empty())
            .map(|(label, values)| plot::samples(label, subject, values))
            .collect();
        format!(
            r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{STYLE}</style>
</head>
<body>
<h1>{title}</h1>
{warnings}{results}<h2>Roofline</h2>
<p>Each pass over the weights yields one token for each client, or a whole batch of a prompt. With few
tokens a pass, memory sets the limit; with many, arithmetic does.</p>
{roofline}<h2>Samples</h2>
{charts}<h2>Conditions</h2>
{conditions}</body>
</html>
"#,
            roofline = plot::roofline(self),
            conditions = table(&self.conditions_table()),
        )
    }
}

fn table(table: &Table) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cell = |text: &String| format!("<{tag}>{}</{tag}>", escape(text));
        format!("<tr>{}</tr>\n", cells.iter().map(cell).collect::<String>())
    };
    let rows: String = table.0.iter().enumerate().map(row).collect();
    format!("<div class=\"wide\"><table>\n{rows}</table></div>\n")
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_cannot_hold_markup() {
        let page = table(&Table(vec![vec!["<b a=\"&lt;\">".into()]]));
        assert!(page.contains("<th>&lt;b a=&quot;&amp;lt;&quot;&gt;</th>"));
    }
}
