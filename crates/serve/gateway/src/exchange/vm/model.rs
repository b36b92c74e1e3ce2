//! What only the running model can tell: what its template renders, and which tokens it has.
//!
//! The VM is asked when a request first needs to know, so that a plain request waits for nothing.

use std::sync::{Arc, OnceLock, Weak};

use api::{Chat, Template, Vocabulary};
use fleet::Vm;
use models::Tokenizer;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Interrupt, Session};

#[derive(Debug, Default)]
struct Description {
    template: OnceLock<Template>,
    vocabulary: OnceLock<Vocabulary>,
}

fn description(vm: &Arc<Vm>) -> Arc<Description> {
    static KNOWN: Mutex<Vec<(Weak<Vm>, Arc<Description>)>> = Mutex::new(Vec::new());
    let mut known = KNOWN.lock();
    known.retain(|(vm, _)| vm.strong_count() > 0);
    if let Some((_, found)) = known
        .iter()
        .find(|(other, _)| other.as_ptr() == Arc::as_ptr(vm))
    {
        return Arc::clone(found);
    }
    let new = Arc::default();
    known.push((Arc::downgrade(vm), Arc::clone(&new)));
    new
}

impl Session<'_> {
    /// Fits a chat to the model's template.
    pub(super) async fn fit(&mut self, mut chat: Chat) -> Result<Chat, Interrupt> {
        if chat.fits_any_template() {
            return Ok(chat);
        }
        let template = self.template().await?;
        Ok(self
            .exchange
            .memory
            .blocking_if_large(move || template.fit(&mut chat).map(|()| chat))
            .await?)
    }

    async fn template(&mut self) -> Result<Template, Interrupt> {
        let description = description(self.queued.vm());
        if let Some(template) = description.template.get() {
            return Ok(template.clone());
        }
        let (props, mut probes) = (
            self.query("/props", Value::default).await?,
            Template::probes(),
        );
        for probe in &mut probes {
            let body = probe.take();
            match self.query("/apply-template", || body).await {
                Err(Interrupt::Failed(failure)) if failure.status == 400 => {}
                answer => *probe = answer?,
            }
        }
        let template = Template::new(&props, &probes).ok_or_else(|| self.malformed_answer())?;
        Ok(description.template.get_or_init(|| template).clone())
    }

    /// The tokenizer of a model whose texts the gateway tokenises.
    pub(super) fn tokenizer(&self) -> Option<Arc<Tokenizer>> {
        self.queued.vm().instance.info()?.tokenizer.clone()
    }

    pub(super) async fn vocabulary(&mut self) -> Result<Vocabulary, Interrupt> {
        let description = description(self.queued.vm());
        if let Some(vocabulary) = description.vocabulary.get() {
            return Ok(vocabulary.clone());
        }
        let models = self.query("/v1/models", Value::default).await?;
        let text = |add_special| move || json!({"content": "a", "add_special": add_special});
        let bare = self.query("/tokenize", text(false)).await?;
        let framed = self.query("/tokenize", text(true)).await?;
        let vocabulary =
            Vocabulary::new(&models, &bare, &framed).ok_or_else(|| self.malformed_answer())?;
        Ok(description.vocabulary.get_or_init(|| vocabulary).clone())
    }
}
