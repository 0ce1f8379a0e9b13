//! Routes each request to the part that answers it.

use deltafan_api::{ErrorCode, RecoverRequest, Recovered, Refusal};
use deltafan_core::ChannelName;

use super::channel::{Channel, Task, no_such_channel};
use super::context::Context;
use super::{Center, Now, Read, Reply, Request, RequestId};

/// `None` means that the answer follows later.
type Handled = Result<Option<Reply>, Refusal>;

impl Center {
    /// Takes a request. Its answer comes out of [`Center::poll`], at once or later.
    pub fn handle_request(&mut self, id: RequestId, request: Request, now: Now) {
        self.context.now = now;
        if let Some(answer) = self.route(id, request).transpose() {
            self.context.reply(id, answer);
        }
    }

    /// Drops a wait whose caller has gone. Other requests run to their end and are still answered.
    pub fn cancel(&mut self, id: RequestId) {
        if let Some(name) = self.context.waiting.remove(&id) {
            self.with_channel(&name, |channel, _| channel.waits.cancel(id));
        }
    }

    fn route(&mut self, id: RequestId, request: Request) -> Handled {
        let reply = match request {
            Request::Write(name, writer, write) => {
                self.with_channel(&name, |channel, _| channel.enqueue(Task::Write { id, writer, write }))?;
                return Ok(None);
            }
            Request::Read(name, read) => {
                return self.with_channel(&name, |channel, context| channel.read(id, read, context));
            }
            Request::Recover { author, request } => return self.recover(id, &author, request),
            Request::Channels(scope, query) => Reply::Channels(self.list_channels(&scope, &query)),
            Request::PrefixStatus(scope, query) => Reply::PrefixStatus(self.prefix_status(&scope, query)),
            Request::Edge(scope, edge) => Reply::Edge(self.show_edge(&scope, &edge)?),
            Request::SearchEdges(scope, query) => Reply::EdgeSearch(self.search_edges(&scope, &query)),
            Request::Forget(request) => Reply::Forgotten(self.forget(&request)?),
        };
        Ok(Some(reply))
    }

    fn recover(&mut self, id: RequestId, author: &str, request: RecoverRequest) -> Handled {
        let names: Vec<ChannelName> = match (request.channel, request.all) {
            (Some(name), false) => vec![name],
            (None, true) => {
                let nothing = Recovered { channels: Vec::new(), refused: Vec::new() };
                if self.census.diverged.is_empty() {
                    return Ok(Some(Reply::Recovered(nothing)));
                }
                self.context.recoveries.insert(id, (self.census.diverged.len(), nothing));
                self.census.diverged.iter().cloned().collect()
            }
            _ => return Err(Refusal::new(ErrorCode::BadRequest, "give either \"channel\" or \"all\":true")),
        };
        for name in names {
            let started = self
                .with_channel(&name, |channel, context| channel.recover(id, author, request.keep, context));
            if let Err(refusal) = started {
                self.context.reply_for(&name, id, Err(refusal));
            }
        }
        Ok(None)
    }
}

impl Channel {
    fn read(&mut self, id: RequestId, read: Read, context: &mut Context) -> Handled {
        let is_answerable = match read {
            Read::DryRun(_) => true,
            // The version that deleted a channel can be waited for like any other.
            Read::Status(_) | Read::Why(_) | Read::Convergence(_) | Read::Edges(_) => {
                !self.head.version().is_zero()
            }
            Read::Info => self.head.exists() || self.is_diverged(),
            _ => self.head.exists(),
        };
        if !is_answerable {
            return Err(no_such_channel(&self.name));
        }
        let job = match read {
            Read::Info => return Ok(Some(Reply::Channel(self.info()))),
            Read::Settings => return Ok(Some(Reply::Settings(self.head.record.settings()))),
            Read::Status(query) => return Ok(self.status_or_wait(id, &query, context)?.map(Reply::Status)),
            Read::Why(version) => return Ok(Some(Reply::Why(self.why(version, context)?))),
            Read::Convergence(version) => return Ok(Some(Reply::Convergence(self.convergence(version)?))),
            Read::Edges(query) => return Ok(Some(Reply::Edges(self.list_edges(&query, context)?))),
            Read::Rollout => return self.rollout_reply(context).map(Some),
            Read::LastAudit => return Ok(Some(Reply::Audit(self.last_audit()?))),
            Read::Audit(request) => return self.audit_on_call(id, &request, context).map(|()| None),
            Read::Value { key, version: None } => return self.newest_value(&key).map(Some),
            Read::Value { key, version: Some(version) } => self.value_job(id, key, version)?,
            Read::Keys(query) => self.keys_job(id, query)?,
            Read::History(query) => self.history_job(id, &query),
            Read::Diff { query, with_text } => self.diff_job(id, query, with_text)?,
            Read::DryRun(request) => self.dry_run_job(id, request, context)?,
        };
        context.start(job);
        Ok(None)
    }
}
