site_name: corral
# Links name files, so that the built manual opens from a folder, without a server.
use_directory_urls: false

theme:
  name: mkdocs
  highlightjs: false  # The theme would fetch highlight.js from a CDN.

# In a strict build, every warning is an error.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Index: README.md
  - Start:
      - Tutorial: start/tutorial.md
      - Install: start/install.md
      - Moving from ML-Agents: start/moving-from-ml-agents.md
  - How-to:
      - Train with nothing to tune: how-to/auto.md
      - Stop, resume and rewind: how-to/stop-and-resume.md
      - Watch runs in a browser: how-to/ui.md
      - My agent does not learn: how-to/not-learning.md
      - Evaluate a model: how-to/evaluate.md
      - Shape how an agent plays: how-to/shaping.md
      - Train an opponent: how-to/opponents.md
      - Keep the skill while the game changes: how-to/changing-game.md
      - Add curiosity or recordings: how-to/reward-signals.md
      - Search for settings: how-to/tuning.md
      - Train on a GPU: how-to/gpu.md
      - Train without Unity: how-to/environments.md
      - Use corral from Python: how-to/python.md
      - Add other machines: how-to/remote-environments.md
      - Train on a cluster: how-to/clusters.md
      - Extend corral with a plugin: how-to/plugins.md
      - Troubleshooting: how-to/troubleshooting.md
  - Reference:
      - Options: reference/options.md
      - Configuration: reference/configuration.md
      - The recipe of --auto: reference/auto-recipe.md
      - SAC, POCA and self-play: reference/algorithms.md
      - Reward signals and demonstrations: reference/rewards.md
      - Results: reference/results.md
      - Stopping and resuming: reference/resuming.md
      - Findings: reference/findings.md
      - Scene changes: reference/scene-changes.md
      - Unity packages: reference/unity-packages.md
      - Gymnasium environments: reference/gymnasium.md
      - Differences from ML-Agents: reference/ml-agents-differences.md
      - Guarantees and limits: reference/guarantees.md
      - Limits of the browser page: reference/ui-limits.md
      - Watching and steering: reference/rpc.md
      - Clusters and workers: reference/clusters-and-workers.md
      - The Python interface: reference/python-api.md
      - The plugin interface: reference/plugin-api.md
      - Security: reference/security.md
      - Performance: reference/performance.md
  - Internals:
      - Architecture: internals/architecture.md
      - What has been tested: internals/measurements.md
