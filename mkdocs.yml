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
      - Let corral choose the settings: how-to/auto.md
      - Watch runs in a browser: how-to/ui.md
      - My agent does not learn: how-to/not-learning.md
      - Evaluate a model: how-to/evaluate.md
      - Keep the skill while the game changes: how-to/changing-game.md
      - Curiosity and demonstrations: how-to/reward-signals.md
      - Search for settings: how-to/tuning.md
      - Train on a GPU: how-to/gpu.md
      - Train without Unity: how-to/environments.md
      - Use corral from Python: how-to/python.md
      - Add more machines: how-to/remote-environments.md
      - Train on a cluster: how-to/clusters.md
      - Write a plugin: how-to/plugins.md
      - Troubleshooting: how-to/troubleshooting.md
  - Reference:
      - Configuration: reference/configuration.md
      - SAC, POCA and self-play: reference/algorithms.md
      - Results: reference/results.md
      - Findings: reference/findings.md
      - Scene changes: reference/scene-changes.md
      - Unity packages: reference/unity-packages.md
      - Differences from ML-Agents: reference/ml-agents-differences.md
      - Guarantees and limits: reference/guarantees.md
      - Limits of the browser page: reference/ui-limits.md
      - Watching and steering: reference/rpc.md
      - Security: reference/security.md
      - Performance: reference/performance.md
  - Internals:
      - Architecture: internals/architecture.md
      - Measurements: internals/measurements.md
