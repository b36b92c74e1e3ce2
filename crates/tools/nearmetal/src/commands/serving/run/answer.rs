//! One answer, printed as it comes.

use anyhow::{Result, bail};
use api::{ChatRequest, Client, Message};
use terminal::printable;

use super::MAX_TEXT_BYTES;
use crate::output;

/// Prints the answer, and adds it to `text`. Dropping the future cancels the request.
pub async fn print(
    client: &Client,
    target: &str,
    messages: &[Message],
    text: &mut String,
) -> Result<()> {
    let (mut chunks, _) = client
        .chat(ChatRequest::new(Some(target), messages))
        .await?;
    let mut is_cut_short = false;
    while let Some(chunk) = chunks.next().await? {
        is_cut_short |= chunk.is_cut_short();
        // The model is untrusted, and even a pipe may end at a terminal.
        output::write(printable(&chunk.text))?;
        text.push_str(&chunk.text);
        if text.len() as u64 > MAX_TEXT_BYTES {
            bail!("the answer is over the limit of {MAX_TEXT_BYTES} bytes");
        }
    }
    if !text.ends_with('\n') {
        output::line("")?;
    }
    if is_cut_short {
        tracing::warn!(
            "the answer was cut short by the limit on its length; --ctx raises the context",
        );
    }
    Ok(())
}
