//! The negotiator's own ads at the collectors.

use eyrie_classad::{Ad, AdBuilder, Expr, Value};
use eyrie_wire::Command;

use crate::Negotiator;
use crate::accountant::{AccountantSettings, ListingForm};

impl Negotiator {
    pub(crate) async fn keep_advertising(&self) {
        loop {
            self.daemon.advertise(Command::UPDATE_NEGOTIATOR_AD, self.ad());
            tokio::select! {
                biased;
                () = self.announce.notified() => {}
                () = tokio::time::sleep(self.settings().update_interval) => {}
            }
        }
    }

    /// The negotiator ad as of now.
    pub fn ad(&self) -> Ad {
        let mut ad = self.daemon.describe();
        ad.set("MyType", "Negotiator").set("Name", &*self.name);
        ad.set("NegotiatorIpAddr", self.daemon.address().to_string());
        self.history.lock().describe(&mut ad);
        ad.build()
    }

    /// Sends the accounting ads of every group, and of these users.
    pub(crate) fn advertise_accounts<'a>(&self, users: impl IntoIterator<Item = &'a str>) {
        let settings = &self.settings().accounting;
        for group in settings.group_names() {
            self.advertise_account(group, settings);
        }
        for user in users {
            self.advertise_account(user, settings);
        }
    }

    /// Sends one accounting ad, or withdraws it if there is no such account.
    pub(crate) fn advertise_account(&self, name: &str, settings: &AccountantSettings) {
        if !settings.advertise {
            return;
        }
        let ad = self.shared.accountant.lock().ad(name, ListingForm::Advertised, settings, &self.name);
        match ad {
            Some(ad) => self.daemon.advertise(Command::UPDATE_ACCOUNTING_AD, ad),
            None => {
                // These two attributes make the collector's key, so another negotiator's ad for the same user stays.
                let mut query = invalidation("Accounting", "Name", name);
                query.set("Name", name).set("NegotiatorName", &*self.name);
                self.daemon.advertise(Command::INVALIDATE_ACCOUNTING_ADS, query.build());
            }
        }
    }

    /// Invalidates the negotiator ad, and all accounting ads that came from this negotiator.
    pub(crate) fn withdraw(&self) {
        let accountant = invalidation("Accounting", "NegotiatorName", &self.name).build();
        self.daemon.advertise(Command::INVALIDATE_ACCOUNTING_ADS, accountant);
        let own = invalidation("Negotiator", "Name", &self.name).set("Name", &*self.name).build();
        self.daemon.advertise(Command::INVALIDATE_NEGOTIATOR_ADS, own);
    }
}

/// A query that selects the ads of one type in which `attribute` is `value`.
fn invalidation(kind: &str, attribute: &str, value: &str) -> AdBuilder {
    let mut query = Ad::builder();
    query.set("MyType", "Query").set("TargetType", kind);
    match Expr::parse(&format!("{attribute} =?= {}", Value::from(value))) {
        Ok(requirements) => query.set_expr("Requirements", &requirements),
        Err(_) => query.set("Requirements", false),
    };
    query
}
