# The context network. `make context-network` trains a successor to `context-1`, going on from that.
# Here a dataset's weight is its share of the crops.
format_version: 1
data:
  classes: {ground: [2], vegetation: [5], building: [6], water: [9], bridge: [17], other: [1, 7, 14, 15, 18]}
  density: 25
  voxel_size: 0.625
  context_network: context-1
  train:
    - &france
      name: Varied
      path: aerial/
      classes: {ground: [2, 3], vegetation: [3, 4, 5], building: [6], water: [9], bridge: [17], other: [1, 7, 14, 15, 18, 64]}
      options: {copies: 4, turn: true, points: 400000}
      weight: 6
    - {<<: *france, options: {copies: 4, turn: true, relief: 0.8, density: [0.2, 12], strays: 0.02}, weight: 4}
    - {<<: *france, options: {copies: 4, turn: true, photogrammetry: true, relief: 0.2, strays: 0.0005}, weight: 3}
    - &netherlands
      name: Varied
      path: ahn/
      classes: {ground: [2], vegetation: [1], building: [6], water: [9], bridge: [26], other: [1, 7, 18]}
      options: {copies: 5, turn: true, points: 400000}
      weight: 9
    - {<<: *netherlands, options: {copies: 4, turn: true, stretch: [0.8, 2.5], density: [0.2, 4], strays: 0.02}, weight: 4}
    - {<<: *netherlands, options: {files: [delft*], copies: 8, turn: true, photogrammetry: true, strays: 0.0005}, weight: 2}
    - &surveys
      name: Varied
      path: surveys/
      classes:
        ground: [2, 100]
        vegetation: [5, 100, 101, 102]
        building: [6, 102]
        water: [9]
        bridge: [17, 102]
        other: [1, 7, 14, 15, 18]
      options: {files: [auckland*], copies: 6, turn: true, stretch: [0.85, 1.2], points: 400000}
      weight: 15
    - {<<: *surveys, options: {files: [auckland*, slovenia*], copies: 3, turn: true, stretch: [0.7, 2.2], density: [0.2, 5], strays: 0.02}, weight: 5}
    - {<<: *surveys, options: {files: ["auckland_[efpsu]*", slovenia*], copies: 3, turn: true, relief: 0.7, density: [1, 10]}, weight: 4}
    - {<<: *surveys, options: {files: [slovenia*], copies: 5, turn: true, photogrammetry: true, strays: 0.0005}, weight: 2}
    - {<<: *surveys, options: {files: [slovenia*, corridors*, autzen*, espoo*, florida*], copies: 6, turn: true, density: [1, 40], points: 500000}, weight: 8}
    # These producers left water as ground, or just above it.
    - <<: *surveys
      classes: {ground: [2, 100], vegetation: [102], building: [102], water: [100], bridge: [17, 102], other: [1, 7, 18]}
      options: {files: [kentucky*, kranenburg*], copies: 6, turn: true, density: [0.5, 8], points: 450000}
      weight: 4
    - name: Varied
      path: steep/
      classes: {ground: [2, 3], vegetation: [3, 4, 5], other: [1, 7, 18]}
      options: {copies: 10, turn: true, density: [0.5, 40], points: 450000}
      weight: 3
    - &whole {<<: *surveys, path: whole/, options: {files: ["auckland_[0-9]*"], turn: true, points: 700000}, weight: 16}
    - {<<: *whole, options: {files: [auckland_sea*], turn: true}, weight: 2}
    - {<<: *whole, options: {files: [gelsenkirchen*], copies: 3, turn: true, density: [1, 12], points: 500000}, weight: 3}
    # This producer left water as ground.
    - <<: *whole
      classes: {ground: [2, 100], vegetation: [5, 102], building: [6, 102], water: [2, 100], bridge: [17, 102], other: [1, 7, 14, 18]}
      options: {files: [holtalen*], copies: 2, turn: true, density: [1, 20], points: 400000}
      weight: 7
    - {<<: *france, options: {copies: 4, turn: true, points: 400000, hard: [closed_canopy, hedges+crowns+closed_canopy, cloud_layer]}, weight: 4}
    - {<<: *surveys, options: {files: ["auckland_[efpsu]*", slovenia*], copies: 3, turn: true, density: [1, 15], hard: crowns+closed_canopy}, weight: 4}
    - {<<: *whole, options: {files: [gelsenkirchen*], copies: 5, density: [2, 12], hard: [crops, stockpiles, solar_farms, crops+crowns]}, weight: 3}
    - {name: Simulated, options: {scenes: 180, density: [1, 12], hard: [lakes, canals, lakes, dams]}, weight: 10}
    - {name: Simulated, options: {scenes: 90, density: [2, 15], style: town, hard: [canals, lakes]}, weight: 4}
    - {name: Simulated, options: {scenes: 30, density: [0.5, 2], size: 420, hard: lakes}, weight: 2}
    - {name: Simulated, options: {scenes: 150, density: [1, 20], style: plain, plan_error: 0.16, hard: [headlands, crags, headlands]}, weight: 7}
    - {name: Simulated, options: {scenes: 200, density: [4, 20], size: 55, rugged: true, plan_error: 0.16, hard: [headlands, crags]}, weight: 5}
    - {name: Simulated, options: {scenes: 210, density: [3, 15], style: plain, hard: [stockpiles, crops, stockpiles, crops, solar_farms, containers, pits]}, weight: 10}
    - {name: Simulated, options: {scenes: 90, density: [2, 15], hard: [crops, greenhouses, green_roofs, dunes, snow, crowns]}, weight: 4}
    - {name: Simulated, options: {scenes: 130, density: [0.15, 3], strays: 0.01}, weight: 8}
    - {name: Simulated, options: {scenes: 100, density: [3, 25], strays: 0.01}, weight: 3}
    - {name: Simulated, options: {scenes: 60, density: [1, 15], style: town}, weight: 3}
    - {name: Simulated, options: {scenes: 180, density: [0.6, 10], style: waterside}, weight: 11}
    - {name: Simulated, options: {scenes: 40, density: [0.3, 1], size: 520, style: industrial}, weight: 4}
    - {name: Simulated, options: {scenes: 70, density: [0.8, 8], style: industrial}, weight: 3}
    - {name: Simulated, options: {scenes: 80, density: [0.3, 12], rugged: true}, weight: 3.5}
    - {name: Simulated, options: {scenes: 110, density: [10, 16], size: 80, style: town, photogrammetry: true, strays: 0.0005}, weight: 3}
    - {name: Simulated, options: {scenes: 50, density: [10, 16], size: 80, photogrammetry: true, strays: 0.0005}, weight: 1.5}
    - {name: Simulated, options: {scenes: 160, density: [0.8, 10], style: plain, strays: 0.0005}, weight: 6}
    - {name: Simulated, options: {scenes: 40, density: [0.3, 1], size: 520, style: plain, strays: 0.0005}, weight: 3}
    - {name: Simulated, options: {scenes: 110, density: [5, 30], rugged: true, plan_error: 0.16}, weight: 5}
    - {name: Simulated, options: {scenes: 70, density: [3, 14], size: 230, style: plain, strays: 0.0005}, weight: 7}
    - {name: Simulated, options: {scenes: 24, density: [4, 12], size: 230, style: industrial}, weight: 2}
dataloader:
  batchsize: 7
training:
  steps: 6000
  learning_rate: 0.004
  precision: bfloat16
