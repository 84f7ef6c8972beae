"""The commands. Each function takes options, calls a workflow, and returns what to print."""

from megamorph.cli.commands import analyses, data, exports, models, pipeline
from megamorph.cli.options import Command

# In the order of `megamorph --help`.
COMMANDS = [
    Command("check", data.check_inputs),
    Command("demo", pipeline.run_demo),
    Command("run", pipeline.run_study),
    Command("ingest", pipeline.ingest_scans),
    Command("add", data.add_feature_set),
    Command("drop", data.drop_feature_set),
    Command("segment", pipeline.segment_scans),
    Command("template", pipeline.update_template),
    Command("register", pipeline.register_scans),
    Command("kernel", pipeline.update_kernels),
    Command("parcellate", pipeline.parcellate_scans),
    Command("status", pipeline.show_status),
    Command("fit", models.fit_model),
    Command("compare", models.compare_models),
    Command("predict", models.predict_scans),
    Command("calibrate", models.calibrate_model),
    Command("about", models.describe_model),
    Command("harmonise", models.harmonize_features),
    Command("vbm", analyses.run_vbm),
    Command("weights", analyses.map_weights),
    Command("caricature", analyses.make_caricature),
    Command("network", analyses.find_network),
    Command("cluster", analyses.find_subgroups),
    Command("normative", analyses.fit_normative_model),
    Command("change", analyses.measure_change),
    Command("report", exports.write_report),
    Command("export", exports.export_data),
    Command("warp", exports.warp_image),
    Command("include", data.include_scans),
    Command("exclude", data.exclude_scans),
    Command("remove", data.remove_scans),
    Command("verify", data.verify_study),
    Command("merge", data.merge_studies),
]
