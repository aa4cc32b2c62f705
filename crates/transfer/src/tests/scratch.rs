//! What a worker sends back.

use super::*;

#[tokio::test]
async fn links_pipes_and_a_missing_output_do_not_cost_the_others() {
    let job = TestJob::new("TransferOutput = \"absent, dead, alias, d\"");
    let run = job.start("scratch").await;
    ["scratch/d/a", "scratch/other/b", "shared/c"].iter().for_each(|name| job.write(name, name));
    let named = [("scratch/dead", "gone"), ("scratch/alias", "scratch/other")];
    let within = [("d/dead", "gone"), ("d/loop", "scratch"), ("d/file", "scratch/other/b"), ("d/shared", "shared")];
    named.iter().for_each(|(link, target)| job.link(link, target));
    within.iter().for_each(|(link, target)| job.link(&format!("scratch/{link}"), target));
    rustix::fs::mkfifoat(rustix::fs::CWD, job.path("scratch/d/pipe"), rustix::fs::Mode::RWXU).unwrap();

    let failure = run.finish(OutputOccasion::Exit).await.unwrap_err();
    assert!(failure.subcode == 2 && failure.reason.contains("absent"), "{failure}");
    assert_eq!(job.tree("home"), ["alias", "alias/b", "d", "d/a", "d/file"]);
    job.write("scratch/absent", "");
    assert_eq!(run.finish(OutputOccasion::Exit).await.unwrap().notes.len(), 3);
}

#[tokio::test]
async fn what_lies_outside_the_scratch_folder_is_sent_only_as_a_copy_that_the_job_made() {
    let job = TestJob::new("");
    let run = job.start("scratch").await;
    job.write("hidden", "secret");
    job.link("scratch/reference", "hidden");
    run.finish(OutputOccasion::Exit).await.unwrap();
    assert!(job.tree("home").is_empty());

    let borrowed = run.scratch.list_outputs(&run.catalog, OutputOccasion::Exit).await.outside_outputs;
    let [OutsideOutput { path, copy, is_named: false }] = &borrowed[..] else { panic!("one file was expected") };
    assert_eq!(*path, job.path("scratch/reference"));
    fs::create_dir(copy.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(job.path("hidden"), copy).unwrap();
    run.finish(OutputOccasion::Exit).await.unwrap();
    assert!(job.tree("home").is_empty());
    fs::remove_file(copy).unwrap();
    fs::write(copy, "copied").unwrap();
    run.finish(OutputOccasion::Exit).await.unwrap();
    assert_eq!((job.tree("home"), job.read("home/reference")), (vec!["reference".into()], "copied".into()));
}

#[tokio::test]
async fn a_change_shows_however_soon_it_comes_and_the_workers_own_files_stay() {
    let job = TestJob::new("TransferInput = \"changed, same\"");
    ["home/changed", "home/same"].iter().for_each(|name| job.write(name, "a"));
    let run = job.start("scratch").await;
    ["scratch/changed", "scratch/.job.ad", "scratch/.update.ad"].iter().for_each(|name| job.write(name, "b"));
    assert_eq!(run.finish(OutputOccasion::Exit).await.unwrap().files, 1);
    assert_eq!(job.read("home/changed"), "b");
}

#[test]
fn a_full_or_broken_scratch_disk_sends_the_job_back() {
    use rustix::io::Errno;
    for (errno, try_again) in
        [(Errno::NOSPC, true), (Errno::DQUOT, true), (Errno::IO, true), (Errno::NAMETOOLONG, false)]
    {
        assert_eq!(TransferError::writing(Path::new("a"), errno).blaming_scratch_disk().try_again, try_again);
    }
}

#[tokio::test]
async fn an_output_that_goes_to_a_url_is_left_to_its_plugin_even_if_it_is_missing() {
    let job = TestJob::new("TransferOutput = \"d/a, d/b\"\nTransferOutputRemaps = \"d/a = mine://a; b = mine://b\"");
    let run = job.start("scratch").await;
    let urls = run.scratch.list_outputs(&run.catalog, OutputOccasion::Exit).await.urls;
    let urls = Vec::from_iter(urls.into_iter().map(|TransferUrl { url, file }| (url, file)));
    assert_eq!(urls, [("mine://a".into(), job.path("scratch/d/a")), ("mine://b".into(), job.path("scratch/d/b"))]);
    run.finish(OutputOccasion::Exit).await.unwrap();
}

#[tokio::test]
async fn inputs_are_renamed_as_the_ad_says_and_the_top_outputs_are_named() {
    let job = TestJob::new(
        "Out = \"o\"\nTransferInput = \"a\"\nTransferInputRemaps = \"a = d/b\"\nTransferOutput = \"d, e\"",
    );
    job.write("home/a", "a");
    let run = job.start("scratch").await;
    assert_eq!(job.read("scratch/d/b"), "a");
    ["scratch/e", "scratch/_condor_stdout", "scratch/core.7.0"].iter().for_each(|name| job.write(name, ""));
    assert_eq!(
        run.scratch.list_outputs(&run.catalog, OutputOccasion::Exit).await.top_names(&run.scratch.streams()).unwrap(),
        "core.7.0,d,e"
    );
}
