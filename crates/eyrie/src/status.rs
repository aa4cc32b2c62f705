//! `eyrie status`: the pool's slots, totals, schedds, submitters and shares.

mod groups;
mod listing;
mod natural_order;

use std::process::ExitCode;

use anyhow::ensure;
use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_client::PoolClient;
use eyrie_store::AdGroups;
use listing::{AdListing, ListingColumns};
use serde_json::json;

use crate::output::PageStyle;
use crate::tool::{PoolOption, block_on};

/// It finds the pool, and its own credentials, through CONDOR_CONFIG.
#[derive(clap::Args)]
pub(crate) struct StatusArgs {
    /// What to list; by default the daemons and the slots
    view: Option<StatusView>,

    #[command(flatten)]
    pool: PoolOption,

    /// Only the ads for which this is true
    #[arg(long, value_name = "EXPR", value_parser = |text: &str| Expr::parse(text))]
    constraint: Option<Expr>,

    /// Sum the slots for each value of these expressions, which have commas between them
    #[arg(long, value_name = "EXPRS", value_parser = |text: &str| AdGroups::by(text).map(|_| text.to_string()))]
    group_by: Vec<String>,

    /// Ask again and again, until Ctrl-C
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "2", value_parser = clap::value_parser!(u32).range(1..))]
    watch: Option<u32>,

    /// Print one object; with --watch, one on each line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum StatusView {
    /// Each slot
    Slots,
    /// Slots by state, for each platform
    Totals,
    /// Each schedd's jobs
    Schedds,
    /// Each submitter's jobs at each schedd
    Submitters,
    /// What users and groups hold, against their shares and quotas
    Shares,
}

pub(crate) fn run(args: StatusArgs) -> anyhow::Result<ExitCode> {
    let is_of_slots = matches!(args.view, None | Some(StatusView::Slots | StatusView::Totals));
    ensure!(is_of_slots || args.group_by.is_empty(), "--group-by sums slots, and goes with no other view");
    let pool = args.pool.client()?;
    let style = PageStyle { json: args.json, watch: args.watch };
    block_on(async {
        if style.watch.is_none() {
            style.show(&args.render(&pool, style).await?).await?;
            return Ok(ExitCode::SUCCESS);
        }
        loop {
            let page = args.render(&pool, style).await.unwrap_or_else(|error| style.error_page(&error));
            style.show(&page).await?;
        }
    })
}

impl StatusArgs {
    async fn render(&self, pool: &PoolClient, style: PageStyle) -> anyhow::Result<Vec<u8>> {
        if !self.group_by.is_empty() {
            return self.render_groups(pool, &self.group_by.join(", "), style).await;
        }
        let columns = match self.view {
            Some(StatusView::Totals) => return self.render_groups(pool, "Arch, OpSys", style).await,
            None | Some(StatusView::Slots) => &listing::SLOTS,
            Some(StatusView::Schedds) => &listing::SCHEDDS,
            Some(StatusView::Submitters) => &listing::SUBMITTERS,
            Some(StatusView::Shares) => &listing::SHARES,
        };
        self.render_listing(pool, columns, style).await
    }

    async fn render_groups(&self, pool: &PoolClient, by: &str, style: PageStyle) -> anyhow::Result<Vec<u8>> {
        let groups = groups::fetch(pool, by, self.query()).await?;
        if style.json {
            return Ok(style.json_page(&eyrie_web::groups_as_json(&groups)));
        }
        let mut page = Vec::new();
        groups::write_table(&mut page, &groups)?;
        Ok(page)
    }

    async fn render_listing(
        &self,
        pool: &PoolClient,
        columns: &'static ListingColumns,
        style: PageStyle,
    ) -> anyhow::Result<Vec<u8>> {
        let mut listings = Vec::new();
        if self.view.is_none() {
            listings.push(AdListing::fetch(pool, &listing::DAEMONS, Ad::builder()).await?);
        }
        listings.push(AdListing::fetch(pool, columns, self.query()).await?);
        if style.json {
            let mut object = json!({});
            for listing in &listings {
                listing.add_to_json(&mut object);
            }
            return Ok(style.json_page(&object));
        }
        let mut page = Vec::new();
        for listing in &listings {
            if !page.is_empty() {
                page.push(b'\n');
            }
            listing.write_table(&mut page)?;
        }
        Ok(page)
    }

    fn query(&self) -> AdBuilder {
        let mut query = Ad::builder();
        if let Some(constraint) = &self.constraint {
            query.set_expr("Requirements", constraint);
        }
        query
    }
}
