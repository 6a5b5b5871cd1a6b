"""Print the results and the targets, and draw the chart."""

MIB = 1 << 20

# The workload and the work; then ours, theirs, and how many times as fast ours must be.
SPEEDS = [
    ("GPT-2", "first load", "gpupickle", "torch", 2),
    ("GPT-2", "first load, cheap pages", "gpupickle", "torch", 4),
    ("GPT-2", "load", "gpupickle", "torch", 4),
    ("GPT-2", "load", "torch, by gpupickle", "torch", 2),
    ("large arrays", "load", "gpupickle", "joblib", 2),
    ("small tensors", "load", "torch, by gpupickle", "torch", 1.5),
    ("vocabulary", "load", "gpupickle", "pickle", 0.5),
    ("small objects", "load", "gpupickle", "pickle", 0.5),
    ("GPT-2", "overwrite", "gpupickle", "torch", 1),
    ("GPT-2", "save", "gpupickle", "torch", 2.5),
    ("GPT-2", "save", "gpupickle", "safetensors", 1.2),
    ("small tensors", "save", "gpupickle", "torch", 3),
    ("small tensors", "load", "gpupickle", "torch", 8),
    ("GPT-2", "load", "gpupickle, mmap", "safetensors, mmap", 1),
    ("one tensor", "load", "gpupickle, mmap", "safetensors, mmap", 1),
]


def print_results(title, results):
    print(f"\n{title}", flush=True)
    for work, row in results.items():
        print(f"  {work:<24}{'ms':>9}{'range':>18}{'x ours':>9}{'peak MiB':>10}")
        for name, (seconds, peak, fastest, slowest) in row.items():
            ratio, spread = (
                seconds / row["gpupickle"].seconds,
                f"{1000 * fastest:.0f} to {1000 * slowest:.0f}",
            )
            memory = f"{peak / MIB:.0f}" if peak else ""
            print(f"    {name:<22}{1000 * seconds:>9.1f}{spread:>18}{ratio:>9.2f}{memory:>10}")


def print_targets(results, sizes, imports):
    def line(what, found, target, met):
        print(f"  {what:<66}{found:>10}  {target:<14}{'met' if met else 'MISSED'}")

    print("\nTargets")
    for workload, work, ours, theirs, target in SPEEDS:
        if work in results.get(workload, ()):
            row = results[workload][work]
            ratio = row[theirs].seconds / row[ours].seconds
            line(
                f"{work} {workload}: {ours} against {theirs}",
                f"{ratio:.2f}x",
                f">= {target}x",
                ratio >= target,
            )
    saving = max(row["save"]["gpupickle"].peak_bytes for row in map(results.get, sizes)) / MIB
    line("most extra memory in any save", f"{saving:.0f} MiB", "<= 64 MiB", saving <= 64)
    excess = (
        max(
            results[name]["load"]["gpupickle"].peak_bytes - 1.05 * nbytes
            for name, nbytes in sizes.items()
        )
        / MIB
    )
    line(
        "most memory in any load, beyond 1.05x the arrays",
        f"{excess:.0f} MiB",
        "<= 64 MiB",
        excess <= 64,
    )
    _, ratio, used = (seconds / imports["import numpy"] for seconds in imports.values())
    line("import gpupickle, against import numpy", f"{ratio:.2f}x", "<= 1.5x", ratio <= 1.5)
    print(f"  (with dump and load, which are imported on first use: {used:.2f}x)")


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    workloads = [name for name in ("GPT-2", "small tensors") if name in results]
    for workload, panels in zip(
        workloads, figure.subplots(len(workloads), 2, squeeze=False), strict=True
    ):
        for work, panel in zip(
            ("save", "first load" if workload == "GPT-2" else "load"), panels, strict=True
        ):
            row = results[workload][work]
            colours = ["tab:blue" if "gpupickle" in name else "lightgrey" for name in row]
            bars = panel.barh(list(row), [1000 * r.seconds for r in row.values()], color=colours)
            panel.bar_label(bars, fmt="%.0f", padding=3)
            panel.set(title=f"{workload}: {work}, ms", xticks=[])
            panel.invert_yaxis()
            panel.margins(x=0.12)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
